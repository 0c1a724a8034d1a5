"""`--kv-dtype`: which cache a model gets, its answers, and where the option is refused."""

import logging

import numpy as np
import pytest

from tests.support.reference import Reference
from tests.support.servers import ServerProcess, tokens_of
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.registry import choose_backend
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.backend import load_model
from tools import artifacts

IDS = list(range(300, 340))


def load(folder, gpu_path=False, **options):
    return load_model(LoadOptions(model=str(folder), device="cpu", **options), gpu_path=gpu_path)


@pytest.mark.parametrize(
    ("options", "held", "errors"),
    [
        ({}, "float32", (0, 1e-5)),
        ({"kv_dtype": "float16"}, "float16", (1e-5, 1e-3)),
        ({"kv_dtype": "int8"}, "int8", (1e-3, 0.06)),
        ({"quantize": "int8"}, "int8", (1e-3, 0.07)),
        ({"quantize": "int8", "kv_dtype": "float16"}, "float16", (1e-3, 0.06)),
    ],
)
def test_the_cache_follows_the_weights_unless_it_is_named(
    tiny_model, caplog, options, held, errors
):
    with caplog.at_level(logging.INFO):
        loaded = load(tiny_model(), **options)
    assert f"the KV cache holds {held}" in caplog.text
    assert loaded.info.execution_path == "compiled"
    actual = loaded.loop.runner.model.forward([Segment(0, 0, IDS, 40, block_table=range(3))])
    expected = Reference(tiny_model()).logits(IDS)
    assert errors[0] <= np.linalg.norm(actual - expected) / np.linalg.norm(expected) < errors[1]


def test_a_path_without_the_kernels_refuses_it(tiny_model):
    with pytest.raises(LoadError, match=r"int8 needs the CPU's kernels, which this model cannot"):
        load(tiny_model("bloom"), kv_dtype="int8")
    with pytest.raises(LoadError, match="int8 is for a CPU, and the model is on the GPU path"):
        load(tiny_model(), gpu_path=True, kv_dtype="int8")


def test_a_file_that_llama_cpp_serves_refuses_it():
    pytest.importorskip("llama_cpp")
    options = LoadOptions(model=str(artifacts.gguf_model("q8_0")), kv_dtype="int8", gpu_layers=1)
    with pytest.raises(LoadError, match="serves this file since it is given --gpu-layers"):
        choose_backend("auto", options)


def test_a_stream_resumes_on_a_server_with_the_other_cache(tiny_model):
    options = {"tokens": IDS, "temperature": 1, "suppress_eos": True, "max_tokens": 12}
    with ServerProcess(tiny_model(), "--quantize=int8", "--kv-dtype=float16") as server:
        whole = server.client.complete(**options)
    held = {"resume_token": whole.choices[0].start.resume_token, "token_ids": whole.token_ids[:9]}
    with ServerProcess(tiny_model(), "--quantize=int8") as server:
        assert "the KV cache holds int8" in server.log
        assert len(tokens_of(server.client.generate(resume=held, **options))) == 3
