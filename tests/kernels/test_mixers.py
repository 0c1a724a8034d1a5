"""The convolution and the recurrence, on the kernels and in torch, against their formulas."""

import random

import pytest
import torch
from torch.nn.functional import conv1d, normalize, pad

from tests.kernels.cases import error, in_chunks, threads, with_cache
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.batch import ForwardBatch
from tokenwire_backends.transformers.cache import StateTable
from tokenwire_backends.transformers.cpu.operators import CpuOperators
from tokenwire_backends.transformers.ops import Operators

LENGTH, STOPS = 80, [1, 3, 4, 79, 80]

pytestmark = pytest.mark.parametrize("kind", [CpuOperators, Operators])


def with_rejected_drafts(operators, call, tensors):
    """Feed one sequence in steps whose drafts end in wrong tokens. A draft may take two steps."""
    table, outputs, choices, length = StateTable(3), [], random.Random(0), 0

    def step(start, count, draft, wrong):
        rows = [each[start : start + count].clone() for each in tensors]
        for each in rows:
            each[count - wrong :] = torch.nan
        segment = Segment(1, start, range(len(rows[0])), 0, "", range(6), draft_tokens=draft)
        (batch := ForwardBatch([segment])).place_states([table.advance(segment)])
        operators.begin(batch)
        outputs.append(call(operators, *rows)[: count - wrong])

    while length < LENGTH - 8:
        settled, right, wrong = choices.randint(1, 2), choices.randint(0, 3), choices.randint(0, 3)
        step(length, settled + right, right, 0)
        length += settled + right
        if wrong:
            step(length, wrong, wrong, wrong)
        table.truncate(1, length)
    step(length, LENGTH - length, 0, 0)
    return torch.cat(outputs)


def assert_right_in_any_chunks(kind, call, tensors, expected):
    operators = with_cache(kind)
    # What an earlier owner left in a slot must not affect the result.
    in_chunks(operators, call, [each * torch.nan for each in tensors], [LENGTH])
    with threads(3):
        chunked = in_chunks(operators, call, tensors, STOPS)
    assert error(chunked, expected.flatten(0, 1)) < 2e-5
    drafted = with_rejected_drafts(operators, call, [each[1] for each in tensors])
    assert error(drafted, expected[1]) < 2e-5
    if kind is CpuOperators:
        assert drafted.equal(chunked[LENGTH:])
        with threads(1):
            assert in_chunks(operators, call, tensors, [LENGTH], [1]).equal(chunked[LENGTH:])


@pytest.mark.parametrize(("taps", "channels"), [(4, 1070), (3, 5)])
def test_a_convolution(kind, taps, channels):
    inputs, weights, bias = (
        torch.randn(2, LENGTH, channels),
        torch.randn(taps, channels),
        torch.randn(channels),
    )
    padded = pad(inputs.double().mT, (taps - 1, 0))
    expected = conv1d(padded, weights.double().T[:, None], bias.double(), groups=channels).mT
    assert_right_in_any_chunks(
        kind, lambda own, rows: own.convolution(rows, weights, bias), [inputs], expected
    )


@pytest.mark.parametrize(
    ("decays", "has_rates"),
    [((1, 1), False), ((1, 1), True), ((12, 1), True), ((12, 70), False)],
    ids=["mamba-2", "delta-rule", "kimi", "mamba"],
)
def test_a_recurrence(kind, decays, has_rates):
    queries, keys = (normalize(torch.randn(2, LENGTH, 2, 12), dim=-1) for _ in range(2))
    values, logs, rates = (
        torch.randn(2, LENGTH, 4, 70),
        -torch.rand(2, LENGTH, 4, *decays) / 4,
        torch.rand(2, LENGTH, 4),
    )
    state, expected = torch.zeros(2, 4, 12, 70).double(), []
    for token in range(LENGTH):
        query, key = (each[:, token].repeat_interleave(2, 1)[..., None] for each in (queries, keys))
        state, value = state * logs[:, token].double().exp(), values[:, token]
        if has_rates:
            value = rates[:, token, :, None] * (value - (key * state).sum(2))
        state = state + key * value[:, :, None]
        expected.append((query * state).sum(2))
    tensors = [queries, keys, values, logs, *[rates] * has_rates]
    assert_right_in_any_chunks(kind, kind.recurrence, tensors, torch.stack(expected, 1))
