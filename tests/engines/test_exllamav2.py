"""Behaviour specific to ExLlamaV2. `make test-exllamav2` and `make test-gpu` run these tests."""

import json
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.support import tiny_models
from tests.support.reference import Reference
from tests.support.servers import run_command
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.exllamav2.backend import create
from tokenwire_backends.loading.checkpoint import Checkpoint

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


@pytest.fixture
def loading(engines):
    if "exllamav2" not in engines.names:
        pytest.skip("ExLlamaV2 has an environment of its own: run `make test-exllamav2`")
    from tokenwire_backends.exllamav2 import loading

    return loading


@without_gpu
def test_no_gpu_is_refused_before_the_library_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "exllamav2", None)
    with pytest.raises(LoadError, match="needs a GPU"):
        create(LoadOptions(model="any"))


@without_gpu
@pytest.mark.usefixtures("loading")
def test_no_gpu_is_one_line(tiny_model):
    result = run_command("serve", tiny_model(), "--backend=exllamav2", "--listen=127.0.0.1:0")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Error: ExLlamaV2 needs a GPU")


def test_rope_settings_saved_by_transformers_5(loading, tmp_path, sentencepiece_folder):
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    scaling["original_max_position_embeddings"] = 64
    rope = scaling | {"rope_theta": 5e5}
    new = tiny_models.save_model(
        tmp_path / "new", sentencepiece_folder, "llama", rope_parameters=rope
    )
    old = shutil.copytree(new, tmp_path / "old")
    saved = json.loads((old / "config.json").read_text())
    del saved["rope_parameters"]
    (old / "config.json").write_text(
        json.dumps(saved | {"rope_theta": 5e5, "rope_scaling": scaling})
    )

    def rope_settings(config):
        return {k: v for k, v in vars(config).items() if "rope" in k or "rotary" in k}

    ours = loading.read_config(Checkpoint(LoadOptions(model=str(new))))
    assert rope_settings(ours) == rope_settings(loading.exllamav2.ExLlamaV2Config(str(old)))


def test_attention_without_flash_attn_is_causal(loading, tiny_model):
    """The library's SDPA branch passes no mask. The stand-in forward pass would hide that."""
    config = loading.read_config(Checkpoint(LoadOptions(model=str(tiny_model()))))
    modules = loading.exllamav2.ExLlamaV2(config).modules
    layer = next(each for each in modules if isinstance(each, loading.attn.ExLlamaV2Attention))
    torch.manual_seed(0)
    states = [torch.randn(1, 5, heads, config.head_dim).half() for heads in (4, 2, 2)]
    actual = layer._attn_torch(1, 5, *states, layer.Params(1, 5, 0, None, None), config)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(each.transpose(1, 2) for each in states), is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(actual, expected.transpose(1, 2).flatten(2), atol=0.01, rtol=0)


@pytest.fixture
def load(loading, monkeypatch):
    """Give a function that loads all but the weights, and returns the info, model and cache."""
    monkeypatch.setenv("EXLLAMA_NO_FLASH_ATTN", "1")
    monkeypatch.setattr(loading.exllamav2.model, "ExLlamaV2DeviceContext", mock.Mock())
    monkeypatch.setattr(loading.exllamav2.ExLlamaV2, "load", lambda m, s: m.set_device_map(s))
    monkeypatch.setattr(loading.exllamav2.ExLlamaV2CacheBase, "create_state_tensors", mock.Mock())
    monkeypatch.setattr(loading, "ExLlamaV2DynamicGenerator", generator := mock.Mock())
    monkeypatch.setattr(loading, "GeneratorLoop", mock.Mock())

    def load(folder, gpu_split="4", **options):
        options = LoadOptions(model=str(folder), engine_args={"gpu_split": gpu_split}, **options)
        return loading.load_model(options).info, *generator.call_args.args[:2]

    return load


def test_an_unknown_architecture_is_not_taken_for_llama(load, tiny_model):
    """Helium has Llama's tensors and another rotary embedding."""
    with pytest.raises(LoadError, match="does not know HeliumForCausalLM"):
        load(tiny_model("helium"))


@pytest.mark.parametrize(("architecture", "context"), [("mistral", 12), ("qwen3", 256)])
def test_a_context_ends_at_a_window_that_the_library_ignores(
    load, tiny_model, architecture, context
):
    info, *_ = load(tiny_model(architecture, sliding_window=12))
    assert info.context_length == context


@pytest.mark.parametrize(("past", "length"), [(0, 3), (0, 11), (7, 5), (9, 1)])
def test_each_query_has_its_own_sliding_window(load, tiny_model, past, length):
    folder = tiny_model("gemma2", sliding_window=4, attn_logit_softcapping=None)
    info, model, _ = load(folder)
    layer, total = model.modules[1], past + length
    torch.manual_seed(0)
    queries, keys, values = (torch.randn(1, total, heads, 64).half() for heads in (4, 2, 2))
    parameters = layer.Params(1, length, past, None, None)
    actual = layer._attn_torch(1, length, queries[:, past:], keys, values, parameters, model.config)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(each.transpose(1, 2) for each in (queries, keys, values)),
        attn_mask=torch.ones(total, total, dtype=torch.bool).tril().triu(-3),
        scale=layer.scaling,
        enable_gqa=True,
    )
    expected = expected.transpose(1, 2).flatten(2)[:, past:]
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)
    assert info.context_length == 256


def test_each_gpu_of_a_split_has_room_for_its_layers_cache(load, tiny_model):
    """The weights alone would all fit on the first GPU, and the cache of all layers does not."""
    folder = tiny_model(num_hidden_layers=24, max_position_embeddings=2**15)
    _, model, cache = load(folder, "0.25,0.25")
    weights = load_file(folder / "model.safetensors")
    used = Counter()
    for layer, device in model.cache_map.items():
        used[device] += sum(w.nbytes for name, w in weights.items() if f".{layer}." in name)
        used[device] += cache.max_seq_len * 2 * 2 * 64 * 2  # Keys and values, heads, size, bytes.
    assert len(used) == 2
    assert 2**27 < min(used.values()) <= max(used.values()) < 2**28
    with pytest.raises(LoadError, match=r"gpu_split cannot hold .* 32768 tokens"):
        load(folder, "0.25,0.25", context_length=2**15)


@pytest.mark.usefixtures("loading")
@pytest.mark.parametrize("argument", ["cache_type=q8", "gpu_split=4"])
def test_options_and_one_request_at_a_time(engines, tiny_model, monkeypatch, argument):
    monkeypatch.setenv("EXLLAMA_NO_FLASH_ATTN", "1")
    reference = Reference(tiny_model())
    reference.tolerance = 0.5  # A quantised cache rounds more.
    prompts = ["Good morning", "Good morning all", "野"]
    with engines.serve("exllamav2", tiny_model(), "--engine-arg", argument) as server:
        assert server.client.get_model().limits.max_concurrent == 1
        with ThreadPoolExecutor(3) as pool:
            answers = list(
                pool.map(lambda p: server.client.complete(p, temperature=0, max_tokens=8), prompts)
            )
    for prompt, answer in zip(prompts, answers, strict=True):
        reference.assert_greedy(prompt, answer.token_ids, 8)


@pytest.mark.parametrize("arguments", [{"cache_type": "q3"}, {"gpu_split": "half"}, {"size": 1}])
def test_a_bad_engine_argument(loading, tiny_model, arguments):
    with pytest.raises(LoadError, match=f"--engine-arg {next(iter(arguments))}"):
        loading.load_model(LoadOptions(model=str(tiny_model()), engine_args=arguments))
