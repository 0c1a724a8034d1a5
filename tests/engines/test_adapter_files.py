"""Each key of a PEFT folder is applied, changes nothing, or is refused by name."""

import json
import shutil
import typing
from dataclasses import fields

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import tiny_models
from tokenwire_backends import LoadError
from tokenwire_backends.loading.adapter_files import read_adapter

peft = pytest.importorskip("peft")

LAYER = "model.layers.1.self_attn.q_proj"
SAFE_INITS = [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"]


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    kinds = ("lora", "soft")
    return {kind: tiny_models.save_adapter(folder / kind, tiny_model(), kind, 0) for kind in kinds}


@pytest.fixture
def edited(saved, tmp_path):
    def edit(kind="lora", **changes):
        folder = shutil.copytree(saved[kind], tmp_path / kind, dirs_exist_ok=True)
        config = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(config | changes))
        return str(folder)

    return edit


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "changes",
    [
        *({"init_lora_weights": start} for start in SAFE_INITS),
        {"use_rslora": True},
        {"alpha_pattern": {r"layers\.1\..*q_proj": 5, "q_proj": 3}},
        {"r": 2, "rank_pattern": {"q_proj": 8, "v_proj": 8, "down_proj": 8}},
        {"lora_dropout": 0.5, "fan_in_fan_out": True, "bias": "lora_only", "qalora_group_size": 4},
        {"a_later_variant": None, "use_a_later_variant": False},
    ],
    ids=str,
)
def test_an_accepted_lora_gives_what_peft_gives(tiny_model, edited, changes):
    folder, inputs = edited(**changes), torch.randn(3, 256, generator=torch.manual_seed(0))
    plain, base = (AutoModelForCausalLM.from_pretrained(tiny_model()) for _ in range(2))
    tuned = peft.PeftModel.from_pretrained(base, folder).base_model.model
    down, up = read_adapter("a", folder).lora[LAYER]
    ours = plain.get_submodule(LAYER)(inputs) + inputs @ down.T @ up.T
    torch.testing.assert_close(ours, tuned.get_submodule(LAYER)(inputs), atol=1e-4, rtol=0)


def test_every_other_initialisation_is_refused(edited):
    names = typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])[1]
    unsafe = {*typing.get_args(names), "lora_ga", "unheard-of"} - {*SAFE_INITS}
    assert {"astra", "pissa"} < unsafe
    for start in unsafe:
        with pytest.raises(LoadError, match="init_lora_weights") as caught:
            read_adapter("a", edited(init_lora_weights=start))
        assert start in str(caught.value)


def test_every_variant_is_refused_by_name(edited):
    variants = [each.name for each in fields(peft.LoraConfig) if "is_lora_variant" in each.metadata]
    assert "use_dora" in variants
    others = ["use_qalora", "layer_replication", "modules_to_save", "target_parameters"]
    for key in (*variants, *others, "lora_bias", "trainable_token_indices", "a_later_variant"):
        with pytest.raises(LoadError, match=f"it sets {key},"):
            read_adapter("a", edited(**{key: [1]}))
    with pytest.raises(LoadError, match="it sets modules_to_save,"):
        read_adapter("a", edited("soft", modules_to_save=["lm_head"]))


def test_a_rank_that_is_not_the_tensors_is_refused(edited):
    with pytest.raises(LoadError, match=r"its r is 4, but \S+ has rank 8"):
        read_adapter("a", edited(r=4))


@pytest.mark.parametrize("kind", ["lora", "soft"])
def test_a_tensor_that_nothing_reads_is_refused(edited, kind):
    path = f"{(folder := edited(kind))}/adapter_model.safetensors"
    save_file(load_file(path) | {"lm_head.weight": torch.zeros(2)}, f"{path}.new")
    shutil.move(f"{path}.new", path)
    with pytest.raises(LoadError, match=r"it holds lm_head\.weight"):
        read_adapter("a", folder)
