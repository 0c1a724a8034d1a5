"""The convolution and the recurrence, on the kernels and in torch, against their formulas."""

import pytest
import torch
from torch.nn.functional import conv1d, normalize, pad

from tests.kernels.cases import error, in_chunks, threads, with_cache
from tokenwire_backends.transformers.cpu.operators import CpuOperators
from tokenwire_backends.transformers.ops import Operators

LENGTH, STOPS = 80, [1, 3, 4, 79, 80]

pytestmark = pytest.mark.parametrize("kind", [CpuOperators, Operators])


def assert_right_in_any_chunks(kind, call, tensors, expected):
    operators = with_cache(kind)
    # What an earlier owner left in a slot must not affect the result.
    in_chunks(operators, call, [each * torch.nan for each in tensors], [LENGTH])
    with threads(3):
        chunked = in_chunks(operators, call, tensors, STOPS)
    assert error(chunked, expected.flatten(0, 1)) < 2e-5
    if kind is CpuOperators:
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
