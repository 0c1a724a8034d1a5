"""Files from llama.cpp's converter on our compiled path, against llama.cpp on the same file."""

import random
import re
import shutil
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.gguf_converter import converter
from tests.support.gguf_files import save_rwkv6
from tests.support.gguf_variants import VARIANTS, quantize, rewrite, save_variant
from tests.support.llama_cpp_reference import plain_logprobs
from tests.support.tiny_models import VOCAB_SIZE, train_tokenizer
from tokenwire_backends import Segment
from tokenwire_backends.loading.gguf.file import GgufFile
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.batch import NO_ADAPTERS
from tokenwire_backends.transformers.cpu.matrices import Packer
from tokenwire_backends.transformers.cpu.operators import CpuOperators
from tokenwire_backends.transformers.gguf.architectures import ARCHITECTURES
from tokenwire_backends.transformers.gguf.model import load_model, read_config
from tokenwire_backends.transformers.loading.rope import (
    freeze_rope,
    short_window,
    tabulate_long_rope,
)
from tokenwire_backends.transformers.model import PackedModel

# The prompt is longer than any variant's sliding window.
IDS = random.Random(0).choices(range(3, VOCAB_SIZE), k=48)
PROMPT, ANSWER = IDS[:24], IDS[24:]
# The file means another model than its checkpoint, and we follow the file.
UNLIKE_THE_CHECKPOINT = {
    "gpt-oss": "llama.cpp rounds the range of YaRN's ramp, although the checkpoint says not to",
    "phi3-window": "llama.cpp turns the sliding window off",
}


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    """Give a function that returns a variant's float32 file."""
    folder = tmp_path_factory.mktemp("gguf")
    tokenizer = train_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    with converter() as convert:

        @cache
        def file_of(name):
            save_variant(folder / name, tokenizer, VARIANTS[name])
            return convert(folder / name, **VARIANTS[name].flags)

        yield file_of
    shutil.rmtree(folder)


def load(path):
    file = GgufFile(path)
    return load_model(file, read_config(file), Packer())


@torch.inference_mode()
def plain(model):
    logits = model(input_ids=torch.tensor([IDS[:-1]])).logits[0, len(PROMPT) - 1 :]
    return logits.log_softmax(-1).numpy()


def compiled(model):
    """Return the logprobs from a prefill and then from decodes."""
    device, shift = torch.device("cpu"), 0
    window, context = short_window(model.config), model.config.max_position_embeddings
    if window and window < context:  # llama.cpp then takes the long factors for every token.
        tabulate_long_rope(model, shift := window, context, device)
    freeze_rope(model)
    packed = PackedModel(model, CpuOperators(torch.float32, device), NO_ADAPTERS, None)
    with ExitStack() as undo:
        packed.patch(undo)
        packed.compile()
        packed.resize(Sizes(context_length=64, slots=1, cache_tokens=64, batch_tokens=32))
        steps = [(0, PROMPT), *((n, [IDS[n]]) for n in range(len(PROMPT), len(IDS) - 1))]
        place = {"block_table": [0, 1, 2, 3], "position_shift": shift}
        rows = [packed.forward([Segment(0, *step, 1, **place)]).copy() for step in steps]
    return torch.from_numpy(np.concatenate(rows)).log_softmax(-1).numpy()


def errors(actual, path):
    """Return each row's distance from llama.cpp's, as a share of the spread of its logits."""
    with plain_logprobs(path) as logprobs:
        expected = logprobs(PROMPT, ANSWER)
    return (actual - expected).std(-1) / expected.std(-1)


def test_every_architecture_is_compared():
    assert {variant.architecture for variant in VARIANTS.values()} == ARCHITECTURES.keys()


def tolerance(name):
    """llama.cpp takes Gemma's GELU from a table of 16-bit floats."""
    return 3e-3 if name.startswith("gemma") else 2e-5


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def edited(file_of, folder, name, keys, tensors):
    """Copy a variant's file. A key that starts with a dot is one of its architecture's own."""
    prefix = VARIANTS[name].architecture
    keys = {prefix + key if key[0] == "." else key: value for key, value in keys.items()}
    return rewrite(file_of(name), folder / "edited.gguf", keys, tensors)


@pytest.mark.parametrize("name", VARIANTS)
def test_float32_agrees_with_llama_cpp_and_the_checkpoint(file_of, name):
    path = file_of(name)
    assert GgufFile(path).architecture == VARIANTS[name].architecture
    model = load(path)
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        assert not tensor.is_meta, key
        assert tensor.numel() < 4096, f"{key} is a copy of a matrix"
    original = AutoModelForCausalLM.from_pretrained(path.with_suffix(""))
    is_alike = np.allclose(plain(model), plain(original), rtol=0, atol=1e-4)
    assert is_alike == (name not in UNLIKE_THE_CHECKPOINT)
    assert errors(compiled(model), path).max() < tolerance(name)


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, "Q4_K_M") for name in VARIANTS), ("qwen35-mtp", "Q8_0"), ("gpt-oss", "MXFP4_MOE")],
)
def test_a_quantized_file_agrees_with_llama_cpp(file_of, name, kind):
    path = quantize(file_of(name), kind)
    # Both engines round activations, each in its own way, so a few tokens take other experts.
    assert np.median(errors(compiled(load(path)), path)) < 0.1


_HEAD_KEYS = [".attention.head_count_kv", ".attention.key_length", ".attention.value_length"]
_SPARE_KV = {"blk.2.attn_k.weight": ones(64, 256), "blk.2.attn_k_norm.weight": ones(32)}
OTHER_HEADERS = {
    "few keys": ("llama-2", dict.fromkeys([*_HEAD_KEYS, ".rope.dimension_count"]), {}),
    "no base": ("llama-3", {".rope.freq_base": None}, {}),
    "the old key for a scale": ("llama-2", {".rope.scale_linear": 4.0}, {}),
    "a scale that is off": ("qwen2-yarn", {".rope.scaling.type": "none"}, {}),
    "an idle window": ("mistral-nemo", {".attention.sliding_window": 12}, {}),
    "idle YaRN settings": ("qwen2-yarn", {".rope.scaling.yarn_beta_fast": 2.0}, {}),
    "no temperature": (
        "ministral-3",
        {".attention.temperature_scale": None, ".rope.scaling.type": "none"},
        {},
    ),
    "no bias": ("qwen2-yarn", {}, {"blk.0.attn_q.bias": None}),
    "no width of experts": (
        "qwen3-experts",
        {".expert_feed_forward_length": None, ".feed_forward_length": 128},
        {},
    ),
    "no width of the shared expert": (
        "qwen2-experts",
        {".expert_shared_feed_forward_length": None, ".feed_forward_length": 96},
        {},
    ),
    "an interval of layers": (
        "qwen35-mtp",
        {".attention.recurrent_layers": None, ".full_attention_interval": 3},
        {},
    ),
    "no window": ("gemma3", {".attention.sliding_window": None}, {}),
    "a period and a cap": (
        "gemma3",
        {".attention.sliding_window_pattern": 2, ".final_logit_softcapping": 3.0},
        {},
    ),
    "no local base or cap": (
        "gemma4-e2b",
        {".rope.freq_base_swa": None, ".final_logit_softcapping": None},
        {},
    ),
    "keys in a layer that shares": ("gemma4-e2b", {}, _SPARE_KV),
    "a hybrid that rotates": ("granite-4-h-tiny", {".rope.scaling.finetuned": None}, {}),
    "no scales": (
        "granite-3",
        dict.fromkeys([".attention.scale", ".embedding_scale", ".residual_scale"]),
        {},
    ),
}


@pytest.mark.parametrize("case", OTHER_HEADERS)
def test_another_header_means_what_it_does_to_llama_cpp(file_of, tmp_path, case):
    path = edited(file_of, tmp_path, *OTHER_HEADERS[case])
    assert errors(compiled(load(path)), path).max() < tolerance(OTHER_HEADERS[case][0])


@pytest.mark.parametrize(
    ("name", "key", "value", "clause"),
    [
        ("llama-2", ".attention.novelty", 1, "has the key llama.attention.novelty, which is not"),
        ("llama-2", "prism.hadamard.version", 1, "has the key prism.hadamard.version"),
        ("llama-2", ".context_length", None, "lacks the key llama.context_length"),
        ("llama-2", ".block_count", "two", "its settings are not valid"),
        ("llama-2", ".attention.causal", False, "llama.attention.causal is False"),
        ("llama-2", ".attention.head_count_kv", [4, 2], "head_count_kv is [4, 2]"),
        ("llama-2", ".attention.value_length", 32, "value_length is 32"),
        ("llama-2", ".rope.dimension_count", 32, "dimension_count is 32"),
        ("llama-2", ".rope.scaling.type", "longrope", "type is longrope"),
        ("llama-2", ".rope.scaling.attn_factor", 1.5, "attn_factor is 1.5"),
        ("qwen3", ".pooling_type", 3, "pooling_type is 3"),
        ("mixtral", ".expert_group_count", 2, "expert_group_count is 2"),
        ("qwen35-small", ".rope.dimension_sections", [8, 4, 4, 0], "sections is [8, 4, 4, 0]"),
        ("qwen35-small", ".attention.layer_norm_rms_epsilon", 0.5, "epsilon is 0.5"),
        ("gemma4-e2b", ".attention.shared_kv_layers", 1, "shared_kv_layers is 1"),
        ("gpt-oss", ".rope.freq_base_swa", 100.0, "freq_base_swa is 100.0"),
        ("phi3-window", ".rope.scaling.factor", 2.0, "factor is 2.0"),
        ("lfm2", ".attention.sliding_window", 12, "sliding_window is 12"),
        ("lfm2-experts", ".expert_gating_func", 1, "expert_gating_func is 1"),
        ("granite-3", ".rope.scaling.finetuned", False, "finetuned is False"),
    ],
)
def test_a_key_that_would_be_misread_is_refused(file_of, tmp_path, name, key, value, clause):
    with pytest.raises(NotImplementedError, match=re.escape(clause)):
        read_config(GgufFile(edited(file_of, tmp_path, name, {key: value}, {})))


@pytest.mark.parametrize(
    ("name", "tensor", "values", "clause"),
    [
        ("llama-2", "blk.0.attn_q.scale", ones(1), "has the tensor {}, which is not known"),
        ("llama-2", "blk.2.attn_norm.weight", ones(256), "has the tensor {}"),
        ("llama-2", "rope_factors_long.weight", ones(32), "has the tensor {}"),
        ("qwen3", "rope_freqs.weight", ones(64), "has the tensor {}"),
        ("llama-2", "token_embd.weight", None, "lacks the tensor {}"),
        ("llama-2", "blk.1.ffn_norm.weight", None, "lacks the tensor {}"),
        ("phi4-long-factors", "rope_factors_short.weight", None, "lacks the tensor {}"),
        ("llama-2", "blk.0.ffn_up.weight", ones(256, 512), "{} has the shape [256, 512], and not"),
        ("llama-fused-biases", "blk.0.attn_qkv.weight", ones(768, 256), "{} has the shape"),
        ("mixtral", "blk.0.ffn_up_exps.weight", ones(4, 128, 256), "{} has the shape"),
        ("llama-2", "output_norm.weight", ones(256, dtype=np.int32), "{} has a type that has no"),
    ],
    ids=lambda value: "" if isinstance(value, np.ndarray) else None,
)
def test_a_tensor_that_does_not_fit_is_refused(file_of, tmp_path, name, tensor, values, clause):
    with pytest.raises(NotImplementedError, match=re.escape(clause.format(tensor))):
        load(edited(file_of, tmp_path, name, {}, {tensor: values}))


def test_another_architecture_is_refused(tmp_path):
    path = save_rwkv6(tmp_path / "rwkv.gguf", train_tokenizer(tmp_path), VOCAB_SIZE)
    with pytest.raises(NotImplementedError, match="it has the architecture rwkv6"):
        read_config(GgufFile(path))
