"""Each runner, on tiny models of many architectures, against the model's own forward pass."""

from contextlib import closing

import numpy as np
import pytest

from tests.support import tiny_models
from tests.support.reference import Reference
from tokenwire_backends import LoadOptions
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.llama_cpp import backend as llama_cpp
from tokenwire_backends.transformers import backend as transformers

ENGINES = {"transformers": transformers, "llama-cpp": llama_cpp}
A, B = list(range(300, 340)), list(range(400, 440))


def load(backend, path, **options):
    options = {"context_length": 128, "max_concurrent": 3, "threads": 1} | options
    return ENGINES[backend].load_model(LoadOptions(model=str(path), **options))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())


@pytest.fixture(
    scope="module",
    params=[
        ("llama-cpp", "llama", True),
        ("transformers", "llama", True),
        ("transformers", "glm4", True),
        ("transformers", "mistral", True),
        ("transformers", "gemma3_text", True),
        ("transformers", "qwen3", True),
        ("transformers", "gpt2", True),
        ("transformers", "bloom", False),
        ("transformers", "mamba", False),
        ("transformers", "rwkv", False),
    ],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
def loaded(request, tiny_model):
    backend, architecture, can_rewind = request.param
    with closing(load(backend, tiny_model(architecture, backend)).loop.runner) as runner:
        # On transformers this also tells that the model runs as one packed batch.
        assert runner.can_rewind == can_rewind
        yield runner, Reference(tiny_model(architecture))


@pytest.fixture
def case(loaded):
    yield loaded
    for slot in range(3):
        loaded[0].free(slot)


def test_interleaved_sequences_get_their_own_logits(case):
    runner, reference = case
    a, b = reference.logits(A), reference.logits(B)
    assert len(runner.run([Segment(0, 0, A[:20], 0)])) == 0
    assert_close(
        runner.run([Segment(0, 20, A[20:38], 2), Segment(2, 0, B[:5], 5)]), [*a[36:38], *b[:5]]
    )
    assert_close(runner.run([Segment(2, 5, B[5:6], 1), Segment(0, 38, A[38:39], 1)]), [b[5], a[38]])
    runner.free(2)
    assert_close(runner.run([Segment(0, 39, A[39:], 1), Segment(2, 0, A[:3], 1)]), [a[39], a[2]])


def test_a_copy_outlives_its_source(case):
    runner, reference = case
    runner.run([Segment(0, 0, A[:20], 0)])
    length = 15 if runner.can_rewind else 20
    runner.copy(0, 1, length)
    assert_close(runner.run([Segment(0, 20, A[20:], 1)]), reference.logits(A)[-1:])
    runner.free(0)
    runner.run([Segment(0, 0, B, 0)])
    assert_close(
        runner.run([Segment(1, length, B[:4], 1)]), reference.logits(A[:length] + B[:4])[-1:]
    )


def test_trim(case):
    runner, reference = case
    runner.run([Segment(1, 0, A, 0)])
    if runner.can_rewind:
        runner.trim(1, 18)
        assert_close(runner.run([Segment(1, 18, B[:2], 1)]), reference.logits(A[:18] + B[:2])[-1:])
    else:
        with pytest.raises(ValueError, match="cannot rewind"):
            runner.trim(1, 18)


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
    model = load("transformers", folder, context_length=context_length)
    assert model.facts.context_length == (context_length or 32)
    expected = Reference(folder).logits(A[:length])
    assert_close(model.loop.runner.run([Segment(0, 0, A[:10], 10)]), expected[:10])
