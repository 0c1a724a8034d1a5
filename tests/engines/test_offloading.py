"""`--max-memory` on a CPU. With our own kernels, offloading changes no bit of any logit."""

import errno
import os
from unittest import mock

import numpy as np
import psutil
import pytest

from tests.support.reference import Reference
from tests.support.servers import ServerProcess, ServerThread, refused
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.registry import create_backend
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.backend import load_model
from tools import artifacts

IDS = list(range(300, 340))
# This is what the interpreter, the libraries, the compiled step and a few requests' KV take.
ALLOWANCE_BYTES = 800 * 2**20


@pytest.fixture(autouse=True)
def _needs_transformers(engines):
    engines.require("transformers")


def options_for(folder, cap=None, **options):
    capped = {"max_memory": {"": cap}} if cap else {}
    return LoadOptions(model=str(folder), device="cpu", context_length=128, **capped, **options)


def logits(loaded):
    """Return those of a prefill and of two decodes, so that the reading wraps around."""
    model, parts = loaded.loop.runner.model, (range(38), range(38, 39), range(39, 40))
    segments = (Segment(0, p.start, IDS[p.start : p.stop], len(p), "", range(3)) for p in parts)
    return np.concatenate([model.forward([segment]).copy() for segment in segments])


@pytest.mark.parametrize("cap", ["1", "800KB"])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_logits_are_those_of_the_whole_model_in_memory(tiny_model, tmp_path, cap, quantize):
    whole = load_model(options_for(tiny_model(), quantize=quantize))
    capped = options_for(tiny_model(), cap, quantize=quantize, offload_folder=str(tmp_path / "new"))
    loaded = load_model(capped)
    assert (loaded.info.execution_path, loaded.info.max_concurrent) == ("compiled", 64)
    assert loaded.info.fingerprint == whole.info.fingerprint
    np.testing.assert_array_equal(logits(loaded), logits(whole))
    assert not list((tmp_path / "new").iterdir())


@pytest.mark.parametrize("architecture", ["gemma3_text", "gpt2", "qwen3_5_text"])
def test_a_16_bit_checkpoint_computes_in_float32(tiny_model, tmp_path, architecture):
    reference = Reference(tiny_model(architecture))
    reference.model.bfloat16().save_pretrained(tmp_path)
    reference.tokenizer.save_pretrained(tmp_path)
    loaded = load_model(options_for(tmp_path, "100KB"))
    assert loaded.info.quantization == "float32"
    assert loaded.info.execution_path == "compiled"
    np.testing.assert_allclose(logits(loaded), Reference(tmp_path).logits(IDS), atol=1e-3)


def test_a_model_that_fits_the_cap_is_not_offloaded(tiny_model):
    with mock.patch("os.preadv", side_effect=AssertionError):
        assert load_model(options_for(tiny_model(), "1GB")).info.max_concurrent == 16


def test_accelerate_offloads_what_our_kernels_cannot(tiny_model, tmp_path, caplog):
    folder = tiny_model("qwen3_moe")
    loaded = load_model(options_for(folder, "3MB", offload_folder=str(tmp_path)))
    assert loaded.info.execution_path == "uncompiled"
    assert "accelerate offloads this model" in caplog.text
    np.testing.assert_allclose(logits(loaded), Reference(folder).logits(IDS), atol=1e-3)
    with pytest.raises(LoadError, match=r"int8 cannot offload this model, since .* has experts"):
        load_model(options_for(folder, "3MB", quantize="int8"))
    with pytest.raises(LoadError, match=r"does not fit --max-memory.*; set --offload-folder$"):
        load_model(options_for(folder, "1MB"))


def test_a_read_that_fails_costs_only_its_request(tiny_model):
    with ServerThread(create_backend("transformers", options_for(tiny_model(), "1"))) as server:
        failing = mock.patch("os.preadv", side_effect=OSError(errno.EIO, os.strerror(errno.EIO)))
        with failing, refused("INTERNAL", "JOB_FAILED"):
            server.client.complete(tokens=IDS, max_tokens=4)
        answer = server.client.complete(tokens=IDS, max_tokens=4, temperature=0)
    Reference(tiny_model()).assert_greedy(IDS, answer.token_ids, 4)


def test_a_real_model_keeps_to_the_cap_and_its_tokens(reference, pytestconfig):
    if pytestconfig.option.tiny:
        pytest.skip("a tiny model takes too little memory to tell")
    with ServerProcess(artifacts.hub_model(), "--device=cpu", "--max-memory=90MB") as server:
        answer = server.client.complete("Once upon a time", temperature=0, max_tokens=6)
        resident = psutil.Process(server.process.pid).memory_info().rss
        offloaded = int(server.wait_for_log(r"each step reads (\d+) MiB")[1]) * 2**20
    reference.assert_greedy("Once upon a time", answer.token_ids, 6)
    assert offloaded > 269e6 - 90e6
    assert resident < 90e6 + ALLOWANCE_BYTES
