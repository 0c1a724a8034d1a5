"""Soft prompts, the checks on adapter files, and offloading."""

import io
import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import tiny_models
from tests.support.reference import Reference
from tests.support.servers import ServerProcess, refused
from tokenwire import FinishReason
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.transformers.backend import load_model

PROMPT = "Good morning all"


def zip_soft_prompt(path, tensor):
    buffer = io.BytesIO()
    np.save(buffer, tensor)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tensor.npy", buffer.getvalue())
        archive.writestr("meta.json", '{"name": "test"}')
    return path


@pytest.fixture(scope="module")
def peft(tmp_path_factory, tiny_model):
    return {
        kind: tiny_models.save_adapter(tmp_path_factory.mktemp(kind), tiny_model(), kind, seed=0)
        for kind in ("soft", "lora")
    }


def test_soft_prompts_share_a_batch_with_loras_and_count_against_the_context(
    tiny_model, peft, tmp_path
):
    tensor = load_file(peft["soft"] / "adapter_model.safetensors")["prompt_embeddings"]
    paths = peft | {"zipped": zip_soft_prompt(tmp_path / "soft.zip", tensor)}
    flags = [f"--adapter={name}={path}" for name, path in paths.items()]
    with ServerProcess(tiny_model(), "--context-length=40", *flags) as server:

        def ask(name):
            return server.client.complete(PROMPT, adapter=name, temperature=0, suppress_eos=True)

        names = ["soft", "", "lora", "zipped"] * 2
        with ThreadPoolExecutor(len(names)) as pool:
            answers = list(pool.map(ask, names))
        with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG"):
            server.client.complete(tokens=[300] * 30, adapter="soft")
    for name, answer in zip(names, answers, strict=True):
        kind = name.replace("zipped", "soft")
        assert answer.usage.total_tokens == (30 if kind == "soft" else 40)
        assert answer.finish_reason == FinishReason.FINISH_REASON_CONTEXT_FULL
        reference = Reference(tiny_model(), adapter=peft.get(kind))
        reference.assert_greedy(
            PROMPT, answer.token_ids, len(answer.token_ids), suppress_tokens=[2]
        )
    assert len({tuple(answer.token_ids[:10]) for answer in answers}) == 3


def test_adapters_that_cannot_be_served(tiny_model, peft, tmp_path):
    def edited(kind, **changes):
        folder = shutil.copytree(peft[kind], tmp_path / next(iter(changes)))
        config = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(config | changes))
        return folder

    for architecture, path, complaint in [
        ("llama", edited("soft", peft_type="PREFIX_TUNING"), "its type is PREFIX_TUNING"),
        (
            "llama",
            zip_soft_prompt(tmp_path / "narrow.zip", np.zeros((3, 7))),
            r"not \[tokens, 256\]",
        ),
        ("llama", zip_soft_prompt(tmp_path / "pickle.zip", np.array([{}])), "allow_pickle"),
        ("llama", tmp_path / "absent", "No such file"),
        ("gpt2", peft["lora"], "does not fit the layer"),
    ]:
        with pytest.raises(LoadError, match=complaint):
            load_model(LoadOptions(model=str(tiny_model(architecture)), adapters={"a": str(path)}))
