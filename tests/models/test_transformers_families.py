"""Each family on transformers, as a tiny model, against the library's own generation."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import quantized_checkpoints, tiny_models
from tests.support.batch_loops import sequence
from tests.support.paths import torch_alone
from tests.support.reference import Reference, user
from tests.support.servers import ServerProcess
from tests.support.transformers_families import FAMILIES
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers import backend
from tokenwire_backends.transformers.cpu import experts
from tokenwire_backends.transformers.cpu.kernels.mixers import COLUMNS
from tokenwire_backends.transformers.cpu.threads import set_threads
from tokenwire_backends.transformers.loading import lazy
from tokenwire_backends.transformers.model import PackedModel
from tokenwire_backends.transformers.patch import latent

OPENING = [1, *range(300, 330)]
# The prompts share a prefix, differ in length, and outnumber the slots.
PROMPTS = [OPENING + list(range(400 + n, 400 + 4 * n)) for n in range(5)] + [[1], [1, 500]]
A, B = list(range(300, 360)), list(range(400, 460))
TOKENS = 12
OWN_CODE = """
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutput

class OwnForCausalLM(LlamaForCausalLM):
    def forward(self, logits_to_keep=slice(None), **inputs):
        hidden = self.model(**inputs)[0][:, logits_to_keep]
        return CausalLMOutput(logits=hidden @ self.model.embed_tokens.weight.T)
"""


@pytest.fixture(autouse=True)
def _needs_transformers(engines):
    engines.require("transformers")


def load(folder, **options):
    defaults = {"device": "cpu", "threads": 1, "max_concurrent": 4, "context_length": 128}
    return backend.load_model(LoadOptions(model=str(folder), **defaults | options))


def reference_of(folder, *, multimodal=False):
    """A multimodal reference is the whole model, with its vision tower."""
    kind = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    with mock.patch("tests.support.reference.AutoModelForCausalLM", kind):
        return Reference(folder)


def assert_own_generation(loaded, reference):
    """Run the prompts as one batch, and then each with its answer and more, from the cache."""
    prompts = PROMPTS
    for _ in range(2):
        sequences = [sequence(ids, TOKENS, ending_ids=frozenset({2})) for ids in prompts]
        for each in sequences:
            loaded.loop.add(each)
        while not loaded.loop.idle:
            loaded.loop.step()
        for ids, each in zip(prompts, sequences, strict=True):
            reference.assert_greedy(ids, each.ids[len(ids) :], TOKENS, eos_token_id=2)
        prompts = [[*each.ids, 600, 601] for each in sequences[3:5]]
    assert all(each.cached_tokens >= len(OPENING) for each in sequences)


def interleaved_error(loaded, reference, adapter="", adapted=None):
    """Return the error of two sequences' logits, fed as chunks and decodes side by side."""
    model, rows = loaded.loop.runner.model, ([], [])
    for ends in [((0, 1), (0, 29)), ((1, 30), (29, 30)), ((30, 31),) * 2, ((31, 60),) * 2]:
        segments = [
            Segment(n, start, (A, B)[n][start:stop], stop - start, ("", adapter)[n], range(n, 8, 2))
            for n, (start, stop) in enumerate(ends)
        ]
        parts = np.split(model.forward(segments).copy(), [segments[0].logit_rows])
        for own, part in zip(rows, parts, strict=True):
            own.extend(part)
    expected = np.concatenate([reference.logits(A), (adapted or reference).logits(B)])
    return np.linalg.norm(np.concatenate(rows) - expected) / np.linalg.norm(expected)


def latent_bytes(reference):
    """Return the bytes of a key, which is the latent and the rotary key, and of a value."""
    config = reference.model.config.get_text_config()
    return (2 * config.kv_lora_rank + config.qk_rope_head_dim) * 4


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)
def test_a_family_takes_its_path_and_equals_its_own_generation(tiny_model, caplog, family):
    folder = tiny_model(family.model_type)
    loaded, reference = load(folder), reference_of(folder, multimodal=family.multimodal)
    model = loaded.loop.runner.model
    assert loaded.info.execution_path == family.path
    assert "compiled experts" not in caplog.text
    assert (model.memory()[0] > 0) == family.recurrent
    assert_own_generation(loaded, reference)
    if family.path != "serial":
        assert interleaved_error(loaded, reference) < 1e-4
    if family.latent_layers:
        assert model.sizes.bytes_per_token == family.latent_layers * latent_bytes(reference)
    if family.multimodal:
        names = [name for name, _ in model._model.named_parameters()]
        assert [name for name, _ in reference.model.named_parameters() if "patch_" in name]
        assert not [name for name in names if "patch_embed" in name or "patch_conv" in name]


@pytest.mark.parametrize(
    "architecture",
    [
        "qwen3_5_text",
        "granitemoehybrid",
        "lfm2",
        "jamba",
        "kimi_linear",
        "deepseek_v3",
        "gpt_oss",
        "llama4_text",
        "gemma4_text",
    ],
)
def test_on_torch_alone(tiny_model, architecture):
    with torch_alone():
        loaded = load(tiny_model(architecture))
    reference = Reference(tiny_model(architecture))
    assert (loaded.info.execution_path, loaded.info.fallbacks) == ("uncompiled", ())
    assert_own_generation(loaded, reference)
    assert interleaved_error(loaded, reference) < 1e-4


@pytest.mark.parametrize(
    "architecture",
    ["gemma4_text", "qwen3_next", "granitemoehybrid", "jamba", "llama4_text", "deepseek_v2"],
)
def test_int8_logits_have_the_same_bits_in_any_batch_chunks_and_threads(tiny_model, architecture):
    loaded = load(tiny_model(architecture), quantize="int8")
    assert (loaded.info.execution_path, loaded.info.fallbacks) == ("compiled", ())
    model = loaded.loop.runner.model
    whole = model.forward([Segment(0, 0, A, len(A), "", range(4))]).copy()
    set_threads(3)
    for start, stop in pairwise([0, 1, 2, 19, 20, 57, 60]):
        neighbour = Segment(1, start, B[start:stop], 0, "", range(4))
        own = Segment(2, start, A[start:stop], 1, "", range(7, 3, -1))
        np.testing.assert_array_equal(model.forward([neighbour, own]), whole[stop - 1 : stop])


@pytest.mark.parametrize("way", [nullcontext, torch_alone], ids=["kernels", "torch"])
@pytest.mark.parametrize("architecture", ["mamba", "mamba2", "qwen3_5_text"])
def test_a_recurrent_state_reaches_the_next_chunk_in_16_bits(tiny_model, architecture, way):
    with way():
        loaded = load(tiny_model(architecture), dtype="bfloat16")
    assert loaded.info.execution_path == ("uncompiled" if way is torch_alone else "compiled")
    assert interleaved_error(loaded, Reference(tiny_model(architecture))) < 0.03


@pytest.mark.parametrize("way", [nullcontext, torch_alone], ids=["kernels", "torch"])
def test_a_lora_on_a_mixer_changes_only_its_own_sequence(tiny_model, tmp_path, way):
    folder = tiny_model("qwen3_5_text")
    targets = ["in_proj_qkv", "out_proj", "down_proj"]
    lora = tiny_models.save_adapter(tmp_path, folder, "lora", seed=0, targets=targets)
    with way():
        loaded = load(folder, adapters={"a": str(lora)})
    assert loaded.info.execution_path != "serial"
    assert interleaved_error(loaded, Reference(folder), "a", Reference(folder, lora)) < 1e-4


@pytest.mark.parametrize(
    "architecture",
    ["qwen3_5_text", "granitemoehybrid", "lfm2", "gpt_oss", "llama4_text", "rwkv", "youtu"],
)
def test_chats_on_a_server_find_all_but_the_last_exchange_cached(tiny_model, architecture):
    window = "context_length" if architecture == "rwkv" else "max_position_embeddings"
    folder = tiny_model(architecture, **{window: 512})
    reference = Reference(folder)

    def chat(subject):
        history, lengths = [], []
        for turn in range(10):
            history += user(f"{subject} {turn}")
            answer = server.client.complete(messages=history, temperature=0, max_tokens=4)
            lengths.append(answer.usage.prompt_tokens)
            asked = list(history)
            # The history differs from what was generated, as when a template drops the thinking.
            history.append({"role": "assistant", "content": "Good morning all"})
        return asked, answer, lengths

    with (
        ServerProcess(folder, "--device=cpu", "--threads=1") as server,
        ThreadPoolExecutor(3) as pool,
    ):
        chats = list(pool.map(chat, "abc"))
    header = len(reference.tokenizer.encode(" assistant:", add_special_tokens=False))
    for asked, answer, lengths in chats:
        reference.assert_greedy(asked, answer.token_ids, 4)
        assert answer.usage.cached_tokens >= lengths[-2] - header


@pytest.mark.parametrize(
    ("architecture", "bytes_per_token", "bytes_per_slot"),
    [
        # One layer of three attends. The others hold 3 inputs of 160 channels, and 4 heads' states,
        # whose 24 columns are padded.
        ("qwen3_5_text", 2 * 2 * 64 * 4, 2 * (3 * 160 + 4 * 16 * COLUMNS) * 4),
        # Two layers of four have KV of their own, with heads of 64 and 128.
        ("gemma4_text", 2 * 2 * (64 + 128) * 4, 0),
        # Each of two layers has five vectors.
        ("rwkv", 0, 2 * 5 * 64 * 4),
        ("bloom", 2 * 2 * 64 * 4, 0),
    ],
)
def test_memory_is_counted_as_it_is_needed(
    tiny_model, architecture, bytes_per_token, bytes_per_slot
):
    model = load(tiny_model(architecture)).loop.runner.model
    pools = filter(None, (model.sizes, model.sizes.sliding))
    assert sum(pool.bytes_per_token for pool in pools) == bytes_per_token
    assert model.memory().bytes_per_slot == bytes_per_slot


def test_the_text_model_of_a_multimodal_checkpoint_keeps_its_latent(tiny_model):
    folder = tiny_model("mistral3", text_model="mistral4")
    loaded, reference = load(folder), reference_of(folder, multimodal=True)
    assert loaded.loop.runner.sizes.bytes_per_token == 2 * latent_bytes(reference)
    assert_own_generation(loaded, reference)
    assert interleaved_error(loaded, reference) < 1e-4


@pytest.mark.parametrize(
    ("way", "options"),
    [
        (nullcontext, {"quantize": "int8"}),
        (nullcontext, {"dtype": "bfloat16"}),
        (torch_alone, {"dtype": "bfloat16"}),
    ],
    ids=["int8", "bfloat16", "bfloat16-torch"],
)
def test_a_rounded_latent_is_as_accurate_as_expanded_keys(tiny_model, way, options):
    folder = tiny_model("youtu")
    with way():
        absorbed = load(folder, **options)
        with mock.patch.object(backend, "latent_layers", return_value={}):
            expanded = load(folder, **options)
    errors = [interleaved_error(each, Reference(folder)) for each in (absorbed, expanded)]
    assert absorbed.loop.runner.sizes.bytes_per_token < expanded.loop.runner.sizes.bytes_per_token
    assert errors[0] < 1.2 * errors[1]


@pytest.mark.parametrize(
    ("targets", "fallbacks"),
    [(["q_b_proj", "kv_a_proj_with_mqa", "o_proj"], ()), (["kv_b_proj"], ("latent-cache",))],
)
def test_only_a_lora_on_the_up_projection_costs_the_latent(
    tiny_model, tmp_path, targets, fallbacks
):
    folder = tiny_model("youtu")
    lora = tiny_models.save_adapter(tmp_path, folder, "lora", seed=0, targets=targets)
    loaded = load(folder, adapters={"a": str(lora)})
    assert (loaded.info.execution_path, loaded.info.fallbacks) == ("compiled", fallbacks)
    assert interleaved_error(loaded, Reference(folder), "a", Reference(folder, lora)) < 1e-4


def assert_expanded(loaded, folder, path="compiled", tolerance=1e-4):
    assert (loaded.info.execution_path, loaded.info.fallbacks) == (path, ("latent-cache",))
    assert interleaved_error(loaded, Reference(folder)) < tolerance


@pytest.mark.parametrize(("way", "path"), [(nullcontext, "compiled"), (torch_alone, "uncompiled")])
def test_a_wrong_absorption_is_caught_at_start_and_costs_no_path(
    tiny_model, monkeypatch, caplog, way, path
):
    right = latent.head_weights
    monkeypatch.setattr(latent, "head_weights", lambda layer: [w.flip(0) for w in right(layer)])
    with way():
        assert_expanded(load(tiny_model("youtu")), tiny_model("youtu"), path)
    assert "cannot take the latent cache: its logits differ" in caplog.text


def test_an_up_projection_with_a_bias_is_not_absorbed(tiny_model, tmp_path, monkeypatch, caplog):
    from transformers.models.youtu.modeling_youtu import YoutuAttention

    def with_bias(layer, *given, own=YoutuAttention.__init__, **named):
        own(layer, *given, **named)
        layer.kv_b_proj.bias = torch.nn.Parameter(torch.zeros(layer.kv_b_proj.out_features))

    source = tiny_model("youtu")
    monkeypatch.setattr(YoutuAttention, "__init__", with_bias)
    assert_expanded(load(tiny_models.save_model(tmp_path, source, "youtu")), tmp_path)
    assert "its kv_b_proj has a bias" in caplog.text


def test_an_up_projection_that_is_stored_quantized_is_not_absorbed(tiny_model, tmp_path, caplog):
    folder, floats = quantized_checkpoints.save_pair(
        tiny_model("youtu", kv_lora_rank=128),
        tmp_path,
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
        quantized_checkpoints.gptq,
        lambda name: "kv_b_proj" in name,
    )
    assert_expanded(load(folder), floats, tolerance=0.04)
    assert "its kv_b_proj is stored quantized" in caplog.text


@pytest.mark.parametrize(("way", "path"), [(nullcontext, "compiled"), (torch_alone, "uncompiled")])
def test_an_offloaded_up_projection_is_not_absorbed(tiny_model, tmp_path, way, path):
    with way():
        loaded = load(tiny_model("youtu"), max_memory={"": "2MB"}, offload_folder=str(tmp_path))
    assert_expanded(loaded, tiny_model("youtu"), path)


def test_states_and_kv_fit_in_memory_together(tiny_model, monkeypatch):
    folder, free = tiny_model("granitemoehybrid", mamba_n_heads=8, mamba_d_head=64), 2**22
    monkeypatch.setattr(backend, "free_memory", lambda _: free)
    model = load(folder, max_concurrent=None).loop.runner.model
    states = (model.sizes.slots + model.spare_slots) * model.memory()[0]
    assert 1 < model.sizes.slots <= model.spare_slots < 16
    assert states + model.sizes.cache_tokens * model.memory()[1] < 0.7 * free
    with pytest.raises(LoadError, match=r"states of 64 requests need 6 MiB.* --max-concurrent"):
        load(folder, max_concurrent=64)


@pytest.mark.parametrize(
    "architecture", ["mamba", "gemma4_text", "qwen3_moe", "opt", "llama4_text"]
)
def test_a_16_bit_checkpoint_gives_the_logits_of_float32(tiny_model, tmp_path, architecture):
    """The weights are not widened as they load, and each of these reads some in its own way."""
    saved = Reference(tiny_model(architecture))
    saved.model.bfloat16().save_pretrained(tmp_path)
    saved.tokenizer.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert (loaded.info.quantization, loaded.info.execution_path) == ("float32", "compiled")
    assert interleaved_error(loaded, Reference(tmp_path)) < 1e-4


def test_gemma_4_with_experts_is_compiled(sentencepiece_folder, tmp_path):
    mixture = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48}
    tiny_models.save_model(
        tmp_path, sentencepiece_folder, "gemma4_text", enable_moe_block=True, **mixture
    )
    reference = Reference(tmp_path)
    scales = [each for name, each in reference.model.named_parameters() if "expert_scale" in name]
    for scale in scales:
        scale.data.uniform_(0.2, 3)
    reference.model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert (len(scales), loaded.info.execution_path) == (4, "compiled")
    assert interleaved_error(loaded, reference) < 1e-4


def test_each_experts_pages_are_released_only_a_few_times(tiny_model):
    right, released = lazy.LazyWeights.release, []
    with mock.patch.object(
        lazy.LazyWeights, "release", lambda self, *t: (released.extend(t), right(self, *t))
    ):
        load(tiny_model("qwen3_moe", num_experts=64, num_hidden_layers=1), quantize="int8")
    assert 3 * 64 <= len(released) < 8 * 3 * 64


def test_a_models_own_code_may_multiply_by_its_table_in_16_bits(tiny_model, tmp_path):
    saved = Reference(tiny_model(tie_word_embeddings=True))
    saved.model.bfloat16().save_pretrained(tmp_path)
    saved.tokenizer.save_pretrained(tmp_path)
    reference = Reference(tmp_path)
    (tmp_path / "own.py").write_text(OWN_CODE)
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "own.OwnForCausalLM"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = load(tmp_path, trust_remote_code=True)
    assert type(loaded.loop.runner.model._model).__name__ == "OwnForCausalLM"
    assert loaded.info.execution_path == "compiled"
    assert interleaved_error(loaded, reference) < 1e-4


def test_a_state_that_is_not_copied_is_caught_at_start(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(PackedModel, "copy", lambda *_: None)
    loaded = load(tiny_model("lfm2"))
    assert loaded.info.execution_path == "serial"
    assert loaded.info.fallbacks == ("compiled", "uncompiled")
    assert "cannot take the compiled path: its logits differ" in caplog.text
    assert_own_generation(loaded, Reference(tiny_model("lfm2")))


def test_experts_that_differ_from_the_models_own_are_left_out(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(experts, "_gate", lambda activation, rows: rows.chunk(2, dim=-1)[0])
    folder = tiny_model("llama4_text")
    assert interleaved_error(load(folder), Reference(folder)) < 1e-4
    assert "cannot take the compiled experts: they differ" in caplog.text


def test_an_unknown_attention_argument_is_refused(tiny_model, monkeypatch, caplog):
    """This one would matter only on a long sequence, so the logits at start would not show it."""
    from transformers.models.llama.modeling_llama import LlamaAttention

    own = LlamaAttention.forward
    monkeypatch.setattr(LlamaAttention, "forward", lambda *a, **k: own(*a, **k, keep_only=4096))
    assert load(tiny_model()).info.execution_path == "serial"
    assert "its attention takes the unknown argument keep_only" in caplog.text


def to_fp8(weights):
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([n // 128 for n in weights[name].shape], 1 / 64)
    return {"quant_method": "fp8", "weight_block_size": [128, 128], "dequantize": True}


def to_mxfp4(weights):
    """Give the experts random 4-bit weights. Each block of 32 has a power of two as its scale."""
    for name in [name for name in weights if name.endswith("_proj")]:
        count, inputs, outputs = weights.pop(name).shape
        blocks = (count, outputs, inputs // 32)
        weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(blocks, 127 - 6, dtype=torch.uint8)
    return {"quant_method": "mxfp4", "dequantize": True}


@pytest.mark.parametrize(
    ("architecture", "quantize", "path"),
    [("llama", to_fp8, "compiled"), ("gpt_oss", to_mxfp4, "compiled")],
)
def test_weights_that_are_dequantized_at_load_are_served_and_named_as_floats(
    tiny_model, tmp_path, architecture, quantize, path
):
    folder = shutil.copytree(tiny_model(architecture), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantize(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    loaded, reference = load(folder), Reference(folder)
    reference.model.float()
    assert (loaded.info.quantization, loaded.info.execution_path) == ("float32", path)
    assert interleaved_error(loaded, reference) < 1e-4


@pytest.mark.parametrize("architecture", ["gpt_oss", "granitemoehybrid"])
def test_a_near_tie_between_experts_in_16_bits_costs_no_path(tiny_model, architecture):
    loaded = load(tiny_model(architecture), dtype="bfloat16")
    assert loaded.info.execution_path == "compiled"


def test_an_offloaded_hybrid_model_is_batched(tiny_model, tmp_path):
    folder = tiny_model("qwen3_5_text")
    loaded = load(folder, max_memory={"": "3MB"}, offload_folder=str(tmp_path))
    assert loaded.info.execution_path == "compiled"
    assert interleaved_error(loaded, Reference(folder)) < 1e-4


@pytest.mark.parametrize(
    ("name", "value", "flag"), [("device_map", "auto", "--device"), ("dtype", "auto", "--dtype")]
)
def test_an_engine_argument_that_the_server_sets_names_its_flag(tiny_model, name, value, flag):
    with pytest.raises(LoadError, match=f"^--engine-arg {name} is set by the server; use {flag}"):
        load(tiny_model(), engine_args={name: value})
