"""The compiled path: its cache, what happens without it, and what a step costs in memory."""

import logging
import re
import shutil

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.support import tiny_models
from tests.support.reference import Reference
from tests.support.servers import ServerProcess
from tokenwire_backends import LoadOptions
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.backend import load_model
from tokenwire_backends.transformers.cpu import codegen, compiler, library

IDS = list(range(300, 340))


def load(folder, **options):
    return load_model(LoadOptions(model=str(folder), threads=2, device="cpu", **options))


def logits(loaded, ids=IDS, start=0):
    segment = Segment(0, start, ids, len(ids), block_table=range(256))
    return loaded.loop.runner.model.forward([segment]).copy()


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


def test_all_is_compiled_before_the_first_call_and_only_once(tiny_model, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in (tmp_path, *tmp_path.iterdir())}

    reference = Reference(tiny_model())
    with ServerProcess(tiny_model(), "--device=cpu", "--compile-cache", tmp_path) as server:
        at_start = files()
        for length in (1, 7, 200):
            ids = (IDS * 5)[:length]
            answer = server.client.complete(tokens=ids, temperature=0, max_tokens=20)
            reference.assert_greedy(ids, answer.token_ids, 20)
        model = server.client.get_model()
        assert (model.quantization, model.execution_path) == ("float32", "compiled")
        assert server.log.count("compiling for this CPU") == 2
        assert "--quantize int8 is faster" in server.log
    assert load(tiny_model(), compile_cache=str(tmp_path)).info.execution_path == "compiled"
    assert files() == at_start


def test_with_no_disk_to_write_it_serves_uncompiled_and_warns(tiny_model):
    # Not even root can make a folder here.
    with ServerProcess(tiny_model(), "--device=cpu", "--compile-cache=/dev/null/cache") as server:
        answer = server.client.complete(tokens=IDS, temperature=0, max_tokens=20)
        Reference(tiny_model()).assert_greedy(IDS, answer.token_ids, 20)
        assert server.client.get_model().execution_path == "uncompiled"
        [warning] = [line for line in server.log.splitlines() if "WARNING" in line]
    assert re.search("serving uncompiled.* the compile cache cannot be used", warning)


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("CXX", "no-such-compiler", "there is no C++ compiler"),
        ("TOKENWIRE_CXXFLAGS", "-fno-such-flag", "no-such-flag"),
    ],
)
def test_with_no_working_compiler_it_serves_uncompiled_and_warns(
    tiny_model, monkeypatch, caplog, variable, value, cause
):
    monkeypatch.setenv(variable, value)
    loaded = load(tiny_model())
    assert loaded.info.execution_path == "uncompiled"
    [warning] = warnings(caplog)
    assert cause in warning
    assert error(logits(loaded), Reference(tiny_model()).logits(IDS)) < 1e-4


def test_a_damaged_library_in_the_cache_is_compiled_again(tmp_path):
    source = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'
    compiler.Compiler(str(tmp_path / "whole")).load(source)
    [path] = shutil.copytree(tmp_path / "whole", tmp_path / "damaged").iterdir()
    path.write_bytes(b"")
    assert compiler.Compiler(str(path.parent)).load(source).answer() == 42


def test_wrong_generated_code_is_caught_at_start(tiny_model, monkeypatch, caplog):
    monkeypatch.setitem(codegen._POINTWISE, "neg", "{self}")
    loaded = load(tiny_model())
    assert loaded.info.execution_path == "compiled-kernels"
    [warning] = warnings(caplog)
    assert "cannot take the compiled path: its logits differ" in warning
    assert error(logits(loaded), Reference(tiny_model()).logits(IDS)) < 1e-4


def test_a_wrong_kernel_is_caught_at_start(tiny_model, monkeypatch, caplog):
    right = library.Library.linear
    monkeypatch.setattr(
        library.Library,
        "linear",
        lambda self, name: right(self, name.replace("float32", "bfloat16")),
    )
    loaded = load(tiny_model())
    assert loaded.info.execution_path == "uncompiled"
    [warning] = warnings(caplog)
    assert "the compiled float32 kernel gives wrong results" in warning
    assert error(logits(loaded), Reference(tiny_model()).logits(IDS)) < 1e-4


@pytest.mark.parametrize(
    ("options", "bytes_per_value", "tolerance"),
    [
        ({}, 4, 1e-5),
        ({"dtype": "bfloat16"}, 2, 0.03),
        ({"dtype": "float16"}, 2, 0.005),
        ({"quantize": "int8"}, 2, 0.06),
    ],
    ids=str,
)
def test_each_precision_is_close_to_float32_and_the_same_in_any_batch(
    tiny_model, options, bytes_per_value, tolerance
):
    loaded = load(tiny_model(), **options)
    assert loaded.info.execution_path == "compiled"
    # The cache holds keys and values for 2 layers, each with 2 heads of size 64.
    assert loaded.loop.runner.sizes.bytes_per_token == 2 * 2 * 2 * 64 * bytes_per_value
    whole = logits(loaded)
    assert error(whole, Reference(tiny_model()).logits(IDS)) < tolerance
    singly = [logits(loaded, [token], start)[0] for start, token in enumerate(IDS)]
    np.testing.assert_array_equal(singly, whole)


def test_a_decode_step_copies_no_history(tmp_path, sentencepiece_folder):
    folder = tiny_models.save_model(
        tmp_path, sentencepiece_folder, "llama", max_position_embeddings=4096
    )
    ids = torch.randint(640, (4001,), generator=torch.Generator().manual_seed(0)).tolist()
    loaded = load(folder)
    for start in range(0, 4000, 500):
        logits(loaded, ids[start : start + 500], start)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as step:
        last = logits(loaded, ids[4000:], 4000)
    assert error(last, Reference(folder).logits(ids)[-1:]) < 1e-3
    # One layer's history takes 4 MB.
    assert 0 < sum(max(event.self_cpu_memory_usage, 0) for event in step.events()) < 50_000
