"""Loading on llama.cpp: its reasons for a failure, its sizes, and its arguments."""

import re
from contextlib import closing

import pytest

from tests.support import gguf_files, tiny_models
from tokenwire_backends import Capability, LoadError, LoadOptions
from tokenwire_backends.llama_cpp import arguments, bindings
from tokenwire_backends.llama_cpp.backend import load_model
from tokenwire_backends.llama_cpp.library import api
from tokenwire_backends.loading import host
from tools import artifacts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    artifacts.write_tiny_ggufs(folder, "^(qwen35|mamba2|llama)$")
    return folder


@pytest.fixture(scope="module")
def gemma(folder, sentencepiece_folder):
    """Give a model of 2 sliding-window layers, each with 64 values for a key or a value."""
    return gguf_files.save_gemma3(folder / "g.gguf", sentencepiece_folder, tiny_models.VOCAB_SIZE)


def load(path, **options):
    loaded = load_model(LoadOptions(model=str(path), threads=1, **options))
    loaded.loop.close()
    return loaded


def cache_bytes(path, **options):
    sizes = load(path, **options).loop.runner.sizes
    return pytest.approx(sizes.bytes_per_token * sizes.cache_tokens, abs=sizes.cache_tokens)


def test_an_unknown_architecture_is_named(gemma, tmp_path):
    (tmp_path / "m.gguf").write_bytes(gemma.read_bytes().replace(b"gemma3", b"novel9"))
    with pytest.raises(LoadError, match=r"unknown model architecture: 'novel9'.*may be older"):
        load(tmp_path / "m.gguf")


def test_a_missing_part_is_named(gemma, tmp_path):
    first = gguf_files.split(gemma, tmp_path / "m.gguf")
    next(tmp_path.glob("m-00002-*")).unlink()
    with pytest.raises(LoadError, match=r"m-00002-of-\d+\.gguf.*in one folder"):
        load(first)


def test_a_context_that_llama_cpp_refuses_has_its_reason(gemma):
    with pytest.raises(LoadError, match=r"V cache.* requires flash_attn"):
        load(gemma, engine_args={"type_v": "q8_0", "flash_attn_type": "disabled"})


def test_a_sliding_window_takes_a_window_for_each_slot(gemma):
    position = 2 * 2 * 64 * 4
    # 16 slots and 32 spare ones have 8 tokens each. With a step of 512, that rounds up to 1,024.
    assert cache_bytes(gemma, cache_tokens=8192) == 1024 * position
    assert cache_bytes(gemma, cache_tokens=8192, engine_args={"swa_full": True}) == 8192 * position


def test_a_quantized_cache_is_smaller_and_not_exact(gemma):
    quantized = {"type_k": "q8_0", "type_v": 8}
    # Q8_0 keeps 32 values in 34 bytes.
    assert cache_bytes(gemma, cache_tokens=1024, engine_args=quantized) == 1024 * 2 * 2 * 2 * 34
    assert Capability.EXACT_RESUME in load(gemma).info.capabilities
    assert Capability.EXACT_RESUME not in load(gemma, engine_args=quantized).info.capabilities


@pytest.mark.parametrize("name", ["qwen35-dense", "mamba2-dense", "llama-moe"])
def test_what_llama_cpp_plans_is_what_it_allocates(folder, name, caplog):
    caplog.set_level("DEBUG")
    planned = cache_bytes(folder / f"{name}.gguf")
    last_context = caplog.text.rpartition("constructing llama_context")[2]
    mebibytes = sum(map(float, re.findall(r"(?:KV|RS) buffer size = +([\d.]+)", last_context)))
    assert planned.expected / 2**20 == pytest.approx(mebibytes, abs=0.02)


def test_states_that_do_not_fit_give_fewer_slots_unless_the_operator_asked(
    folder, monkeypatch, caplog
):
    monkeypatch.setattr(host, "free_memory", lambda: 2**24)
    assert 1 <= load(folder / "mamba2-dense.gguf").info.max_concurrent < 16
    assert load(folder / "mamba2-dense.gguf", max_concurrent=100).info.max_concurrent == 100
    assert "16 MiB is free; trying them" in caplog.text


@pytest.mark.parametrize(("layers", "expected"), [(0, set()), (1, {"0"}), (-1, {"0", "1"})])
def test_n_cpu_moe_places_the_experts_of_the_first_layers(folder, caplog, layers, expected):
    caplog.set_level("DEBUG")
    given = arguments.parse_arguments({"n_cpu_moe": layers, "tensor_split": "3,1"})
    model = bindings.Model(folder / "llama-moe.gguf", **given.model)
    placed = re.findall(r"tensor blk\.(\d+)\.(\w+).* buffer type overridden", caplog.text)
    assert {layer for layer, _ in placed} == expected
    assert all(name.endswith("_exps") for _, name in placed)
    with closing(bindings.Context(model)) as context:
        assert context.memory_use().weights.total() > 0


def test_arguments_for_several_gpus():
    assert arguments.parse_arguments({"main_gpu": 1}).model == {
        "main_gpu": 1,
        "split_mode": api.LLAMA_SPLIT_MODE_NONE,
    }
    given = arguments.parse_arguments({"tensor_split": [3, 1], "split_mode": "row"}).model
    assert (given["tensor_split"][:3], given["split_mode"]) == ([3, 1, 0], api.LLAMA_SPLIT_MODE_ROW)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"type_k": 99}, "must be one of f32, f16, bf16"),
        ({"type_k": "q4_k"}, "must be one of"),
        ({"split_mode": "all"}, "none, layer, row"),
        ({"n_ubatch": -1}, "out of range"),
        ({"no_alloc": True}, "from generating"),
        ({"tensor_split": "a,b"}, "such as 3,1"),
        ({"tensor_split": "0,0"}, "such as 3,1"),
        ({"tensor_split": "3,1"}, "needs a GPU"),
        ({"n_cpu_moe": -2}, "from -1"),
    ],
)
def test_a_bad_argument(gemma, given, complaint):
    with pytest.raises(LoadError, match=complaint):
        load(gemma, device="cpu", engine_args=given)
