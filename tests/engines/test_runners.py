"""Each way of running a step, on tiny models, against the model's own forward pass."""

from contextlib import closing, nullcontext
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch

from tests.support.paths import torch_alone
from tests.support.reference import Reference
from tokenwire_backends import LoadOptions
from tokenwire_backends.runtime.runner import Segment

COMPILED = [
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "glm4"),
    *("granite", "olmo2", "cohere", "gpt2", "gpt_neox", "mixtral"),
]
# Each case has the path that it takes on a CPU.
CASES = [
    ("llama-cpp", "llama", ""),
    *(("transformers", name, "compiled") for name in COMPILED),
    *(("transformers", name, "uncompiled") for name in ("llama", "gemma2", "gemma3_text")),
    *(("transformers", name, "serial") for name in ("bloom", "rwkv")),
]
# Granite's default of 1 makes attention so sharp that bfloat16's rounding changes what it picks.
OVERRIDES = {"granite": {"attention_multiplier": 0.06}}
# The largest error of a logit, as a share of the largest logit. Plain transformers in bfloat16
# reaches 0.06, and another sequence's history gives 0.25 to 1.
TOLERANCES = {"float32": 2e-3, "float16": 0.02, "bfloat16": 0.1}
A, B = list(range(300, 340)), list(range(400, 440))


def load(engines, backend, path, **options):
    options = {"context_length": 128, "max_concurrent": 3, "threads": 1} | options
    if backend == "transformers":
        options.setdefault("dtype", engines.dtype)
    if engines.gpu:
        # A server compiles one model. Many in one process would reach the limit on recompiling.
        torch.compiler.reset()
    module = import_module(f"tokenwire_backends.{backend.replace('-', '_')}.backend")
    device = engines.device_of(backend)
    return module.load_model(LoadOptions(model=str(path), device=device, **options))


def expected_path(engines, cpu_path):
    return "gpu" if engines.gpu and cpu_path == "compiled" else cpu_path


@pytest.fixture
def assert_close(engines):
    def check(actual, expected):
        tolerance = TOLERANCES[engines.dtype] * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, atol=tolerance)

    return check


def segment(slot, start, ids, logit_rows):
    """Build a segment. KV blocks are interleaved and descending, so no history is contiguous."""
    return Segment(slot, start, ids, logit_rows, block_table=range(9 + slot, -1, -3))


@pytest.fixture(
    scope="module",
    # One worker takes all of a case's tests, so that its model loads once.
    params=[pytest.param(case, marks=pytest.mark.xdist_group("-".join(case))) for case in CASES],
    ids=lambda case: "-".join(filter(None, case)),
)
def loaded(request, engines, tiny_model):
    backend, architecture, path = request.param
    engines.require(backend)
    if engines.gpu and path == "uncompiled":
        pytest.skip("a GPU has kernels for these models")
    folder = partial(tiny_model, architecture, **OVERRIDES.get(architecture, {}))
    with torch_alone() if path == "uncompiled" else nullcontext():
        loaded = load(engines, backend, folder(backend))
    with closing(loaded.loop.runner.model) as model:
        assert loaded.info.execution_path == expected_path(engines, path)
        assert model.can_truncate == (path != "serial")
        yield model, Reference(folder("transformers"))


@pytest.fixture
def case(loaded):
    yield loaded
    for slot in range(3):
        loaded[0].free(slot)


def test_interleaved_sequences_get_their_own_logits(case, assert_close):
    model, reference = case
    a, b = reference.logits(A), reference.logits(B)
    assert len(model.forward([segment(0, 0, A[:20], 0)])) == 0
    for segments, expected in [
        ([segment(0, 20, A[20:38], 2), segment(2, 0, B[:5], 5)], [*a[36:38], *b[:5]]),
        ([segment(2, 5, B[5:6], 1), segment(0, 38, A[38:39], 1)], [b[5], a[38]]),
    ]:
        assert_close(model.forward(segments), expected)
    model.free(2)
    assert_close(model.forward([segment(0, 39, A[39:], 1), segment(2, 0, A[:3], 1)]), [a[39], a[2]])


def test_a_copy_outlives_its_source(case, assert_close):
    model, reference = case
    model.forward([segment(0, 0, A[:20], 0)])
    length = 15 if model.can_truncate else 20
    model.copy(0, 1, length)
    model.copy_block(9, 10)
    assert_close(model.forward([segment(0, 20, A[20:], 1)]), reference.logits(A)[-1:])
    model.free(0)
    model.forward([segment(0, 0, B, 0)])
    expected = reference.logits(A[:length] + B[:4])[-1:]
    assert_close(model.forward([segment(1, length, B[:4], 1)]), expected)


def test_truncate(case, assert_close):
    model, reference = case
    model.forward([segment(1, 0, A, 0)])
    if model.can_truncate:
        model.truncate(1, 18)
        expected = reference.logits(A[:18] + B[:2])[-1:]
        assert_close(model.forward([segment(1, 18, B[:2], 1)]), expected)
    else:
        with pytest.raises(ValueError, match="cannot be truncated"):
            model.truncate(1, 18)
