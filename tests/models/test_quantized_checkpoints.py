"""Quantized checkpoints on the CPU's kernels, against plain transformers on the same weights."""

import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import quantized_checkpoints as write
from tests.support import tiny_models
from tests.support.reference import Reference
from tests.support.servers import ServerProcess
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.backend import load_model
from tokenwire_backends.transformers.loading.quantized.tensors import find_quantized
from tokenwire_backends.transformers.loading.setup import TorchSetup

IDS = list(range(300, 340))
LAYER = "model.layers.0.self_attn.q_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}, write.gptq
ORDERED = (
    GPTQ[0] | {"sym": False, "desc_act": True},
    partial(write.gptq, sym=False, desc_act=True),
)
AWQ = {"quant_method": "awq", "version": "GEMM", "group_size": 128}, write.awq
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}, write.fp8
PACKED = (
    write.compressed_settings(num_bits=4, symmetric=False, actorder="group"),
    partial(write.compressed, group_size=32, symmetric=False, actorder="group"),
)
W8A8 = write.compressed_settings(num_bits=8), partial(write.compressed, num_bits=8, pack=False)
MXFP4 = {"quant_method": "mxfp4"}, write.mxfp4
# Each token takes both experts, since rounding could choose another in a near tie.
OVERRIDES = {
    "qwen3_moe": {"num_experts": 2, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 2},
    "gpt_oss": {"num_local_experts": 2},
}


@pytest.fixture
def pair(tiny_model, tmp_path):
    def save(method, architecture="llama", chosen=write.is_projection):
        source = tiny_model(architecture, **OVERRIDES.get(architecture, {}))
        return write.save_pair(source, tmp_path, *method, chosen)

    return save


def options(folder, **more):
    return LoadOptions(model=str(folder), device="cpu", **more)


def error_of(actual, floats):
    expected = Reference(floats).logits(IDS)
    return np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))


def plain_logits(folder, **more):
    own = options(folder, **more)
    with torch.inference_mode():
        model = TorchSetup(own, Checkpoint(own), gpu_path=False).model
        return model(torch.tensor([IDS])).logits[0].float().numpy()


def change(folder, tensors):
    """Replace some tensors, and remove those that are `None`."""
    changed = load_file(path := folder / "model.safetensors") | tensors
    save_file({name: each.clone() for name, each in changed.items() if each is not None}, path)


def test_a_server_gives_the_logprobs_of_the_dequantized_weights(pair, tmp_path):
    def chosen(name):
        return name == "lm_head.weight" or (write.is_projection(name) and "0.mlp" not in name)

    folder, floats = pair(ORDERED, chosen=chosen)
    change(folder, {f"{LAYER}.bias": torch.zeros(256)})
    lora = tiny_models.save_adapter(tmp_path / "lora", floats, "lora", seed=0)
    with ServerProcess(folder, "--device=cpu", f"--adapter=lora={lora}") as server:
        model = server.client.get_model()
        assert (model.quantization, model.execution_path) == ("gptq", "compiled")
        for name, adapter in (("", None), ("lora", lora)):
            chunks = server.client.generate(
                tokens=IDS, max_tokens=1, prompt_logprobs=0, adapter=name
            )
            actual = [entry.logprob for chunk in chunks for entry in chunk.prompt_logprobs][-39:]
            logits = torch.from_numpy(Reference(floats, adapter).logits(IDS))
            expected = logits.log_softmax(-1)[range(39), IDS[1:]].numpy()
            assert np.abs(actual - expected).mean() < 0.06


@pytest.mark.parametrize(
    ("method", "architecture", "tolerance"),
    [
        (PACKED, "llama", 0.04),
        (W8A8, "llama", 0.04),
        (GPTQ, "qwen3_moe", 0.04),
        (AWQ, "qwen3_moe", 0.04),
        (FP8, "qwen3_moe", 0.003),  # Only the KV cache is rounded.
        (MXFP4, "gpt_oss", 0.04),
    ],
)
def test_each_method_takes_the_compiled_path(pair, caplog, method, architecture, tolerance):
    def chosen(name):
        return write.is_projection(name) and (method is not MXFP4 or ".experts." in name)

    folder, floats = pair(method, architecture, chosen)
    loaded = load_model(options(folder, kv_dtype="float16"))
    assert loaded.info.quantization == method[0]["quant_method"]
    assert loaded.info.execution_path == "compiled"
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]
    actual = loaded.loop.runner.model.forward([Segment(0, 0, IDS, 40, block_table=range(3))])
    assert error_of(actual, floats) < tolerance


@pytest.mark.parametrize("architecture", ["mixtral", "mistral3"])
def test_tensors_that_the_library_renames(pair, caplog, architecture):
    folder, floats = pair(FP8, architecture)
    actual = plain_logits(folder)
    assert "become floats" not in caplog.text
    np.testing.assert_allclose(actual, plain_logits(floats), atol=1e-3)


def test_a_model_that_computes_in_16_bits(pair):
    folder, floats = pair(GPTQ, "qwen3_moe")
    assert error_of(plain_logits(folder, dtype="bfloat16"), floats) < 0.08


@pytest.mark.parametrize(
    ("architecture", "part"), [("llama", "embed_tokens"), ("qwen3_moe", "experts.1.up_proj")]
)
def test_a_matrix_that_fits_no_kernel_becomes_floats(pair, caplog, architecture, part):
    folder, floats = pair(FP8, architecture, lambda name: part in name)
    assert error_of(plain_logits(folder), floats) < 1e-4
    assert "become floats" in caplog.text


@pytest.mark.parametrize(
    ("method", "tensors", "complaint"),
    [
        (GPTQ, {"qzeros": None}, f"lacks {LAYER}.qzeros"),
        (GPTQ, {"qweight": None}, f"lacks 1 of its weights, such as {LAYER}.weight"),
        (ORDERED, {"g_idx": None}, f"lacks {LAYER}.g_idx"),
        (FP8, {"weight_scale_inv": None}, f"lacks {LAYER}.weight_scale_inv"),
        (PACKED, {"weight_zero_point": None}, f"lacks {LAYER}.weight_zero_point"),
        (PACKED, {"weight_g_idx": None}, f"lacks {LAYER}.weight_g_idx"),
        (AWQ, {"bias": torch.ones(256)}, f"nothing would read 1 .* {LAYER}.bias"),
        (W8A8, {"weight_global_scale": torch.ones(1)}, "nothing would read 1 .*global_scale"),
        (FP8, write.fp8((128, 256))[0], "cannot load the weights"),
    ],
)
def test_a_missing_unread_or_misshapen_tensor(pair, method, tensors, complaint):
    folder, _ = pair(method)
    change(folder, {f"{LAYER}.{key}": each for key, each in tensors.items()})
    with pytest.raises(LoadError, match=complaint):
        plain_logits(folder)


def test_a_missing_expert(pair):
    folder, _ = pair(AWQ, "qwen3_moe")
    expert = "model.layers.1.mlp.experts.1.up_proj"
    change(folder, {f"{expert}.{key}": None for key in ("qweight", "qzeros", "scales")})
    with pytest.raises(LoadError, match="weights"):
        plain_logits(folder)


@pytest.mark.parametrize(
    ("method", "settings", "cause"),
    [
        (GPTQ, {"checkpoint_format": "marlin"}, "the layout marlin"),
        ((GPTQ[0], partial(write.gptq, bits=2)), {}, "have 2 bits"),
        ((GPTQ[0], partial(write.gptq, group_size=16)), {}, "not multiples of 32"),
        (ORDERED, {}, "each expert orders its inputs"),
        (AWQ, {"version": "gemv"}, "not gemm"),
        (W8A8, {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (W8A8, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (W8A8, write.compressed_settings(num_bits=7), "have 7 bits"),
        (W8A8, FP8[0], "is not known"),
        (FP8, {"dequantize": True}, "asks to dequantize"),
    ],
)
def test_what_the_kernels_would_not_apply_is_left_to_transformers(
    pair, caplog, method, settings, cause
):
    folder, _ = pair((method[0] | settings, method[1]), "qwen3_moe")
    assert find_quantized(Checkpoint(options(folder))) is None
    assert cause in caplog.text


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it keeps no peak of memory")
def test_no_second_copy_of_the_experts_is_ever_resident(pair, tmp_path):
    def peak(folder):
        with ServerProcess(
            folder, "--device=cpu", "--context-length=32", "--cache-tokens=32"
        ) as server:
            status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    small, _ = pair(GPTQ, "qwen3_moe")
    large, tensors = shutil.copytree(small, tmp_path / "large"), {}
    for name, shape in (("gate", (2048, 256)), ("up", (2048, 256)), ("down", (256, 2048))):
        own = {key: each.contiguous() for key, each in write.gptq(shape)[0].items()}
        for layer, expert in np.ndindex(2, 128):
            prefix = f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj"
            tensors |= {f"{prefix}.{key}": each for key, each in own.items()}
    change(
        large,
        tensors | {f"model.layers.{n}.mlp.gate.weight": torch.randn(128, 256) for n in (0, 1)},
    )
    config = large / "config.json"
    text = re.sub(r'(num_(local_)?experts": )2', r"\g<1>128", config.read_text())
    config.write_text(text.replace('"moe_intermediate_size": 128', '"moe_intermediate_size": 2048'))
    # The experts take 208 MB in the file and again in tiles, and 1,611 MB as float32.
    assert peak(large) - peak(small) < 208e6 + 130e6
