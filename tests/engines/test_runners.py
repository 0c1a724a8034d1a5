"""Each way of running a step, on tiny models, against the model's own forward pass."""

import os
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

from tests.support import tiny_models
from tests.support.reference import Reference
from tokenwire_backends import LoadOptions
from tokenwire_backends.llama_cpp import backend as llama_cpp
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers import backend as transformers

ENGINES = {"transformers": transformers, "llama-cpp": llama_cpp}
COMPILED = [
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "glm4"),
    *("granite", "olmo2", "cohere", "gpt2", "gpt_neox"),
]
A, B = list(range(300, 340)), list(range(400, 440))


def load(backend, path, **options):
    options = {"context_length": 128, "max_concurrent": 3, "threads": 1} | options
    return ENGINES[backend].load_model(LoadOptions(model=str(path), **options))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())


def segment(slot, start, ids, logit_rows):
    """The slots' blocks are interleaved and in falling order, so that no history is contiguous."""
    return Segment(slot, start, ids, logit_rows, block_table=range(9 + slot, -1, -3))


@pytest.fixture(
    scope="module",
    params=[
        ("llama-cpp", "llama", ""),
        *(("transformers", name, "compiled") for name in COMPILED),
        ("transformers", "mixtral", "compiled-kernels"),
        ("transformers", "llama", "uncompiled"),
        ("transformers", "gemma2", "uncompiled"),
        ("transformers", "gemma3_text", "uncompiled"),
        ("transformers", "bloom", "serial"),
        ("transformers", "mamba", "serial"),
        ("transformers", "rwkv", "serial"),
    ],
    ids=lambda case: "-".join(filter(None, case)),
)
def loaded(request, tiny_model):
    backend, architecture, path = request.param
    with mock.patch.dict(os.environ, {"CXX": "no-such-compiler"} if path == "uncompiled" else {}):
        loaded = load(backend, tiny_model(architecture, backend))
    with closing(loaded.loop.runner.model) as model:
        assert (loaded.facts.execution_path, model.can_truncate) == (path, path != "serial")
        yield model, Reference(tiny_model(architecture))


@pytest.fixture
def case(loaded):
    yield loaded
    for slot in range(3):
        loaded[0].free(slot)


def test_interleaved_sequences_get_their_own_logits(case):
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


def test_a_copy_outlives_its_source(case):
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


def test_truncate(case):
    model, reference = case
    model.forward([segment(1, 0, A, 0)])
    if model.can_truncate:
        model.truncate(1, 18)
        expected = reference.logits(A[:18] + B[:2])[-1:]
        assert_close(model.forward([segment(1, 18, B[:2], 1)]), expected)
    else:
        with pytest.raises(ValueError, match="cannot be truncated"):
            model.truncate(1, 18)


@pytest.mark.parametrize(("context_length", "length"), [(None, 20), (128, 40)])
def test_long_rope_does_not_depend_on_a_neighbour(
    tmp_path, sentencepiece_folder, context_length, length
):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
    folder = tiny_models.save_model(
        tmp_path,
        sentencepiece_folder,
        "phi3",
        rope_parameters=rope,
        original_max_position_embeddings=32,
    )
    model = load("transformers", folder, context_length=context_length, cache_tokens=256)
    assert model.facts.context_length == (context_length or 32)
    assert model.facts.execution_path == "compiled"
    expected = Reference(folder).logits(A[:length])
    assert_close(model.loop.runner.model.forward([segment(0, 0, A[:10], 10)]), expected[:10])
