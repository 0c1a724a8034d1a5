"""Generated row functions, against the same torch code in float64."""

import pytest
import torch
from torch.nn import functional

from tests.kernels.cases import compiled, threads

GENERATOR = torch.Generator().manual_seed(0)
TABLE, WEIGHT = (torch.randn(rows, 90, generator=GENERATOR).bfloat16() for rows in (7, 40))


def rotated(x):
    pairs = torch.view_as_complex(x.reshape(len(x), -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(x[:, :45]), x[:, :45]) * 2)


def routed(x):
    values, chosen = x.view(len(x), 9, 10).topk(3)
    scores = torch.zeros_like(x).view(len(x), 9, 10).scatter(2, chosen, values)
    return torch.cat([scores.flatten(1), x.gather(1, chosen[:, 0]), chosen[:, 1].to(x)], 1)


def in_place(x):
    y = x.clone()
    y[:, 1::3] = y[:, ::3] * 2
    y[y > 1] = 0
    return y.mul_(x).masked_fill_(~(x > -1).bool(), 5)


FUNCTIONS = {
    "activations": lambda x: torch.cat(
        [
            f(x * 9)
            for f in (functional.gelu, functional.silu, torch.tanh, torch.relu, functional.softplus)
        ]
        + [functional.gelu(x * 9, approximate="tanh")],
        1,
    ),
    "logarithms": lambda x: torch.stack([(x * 8).exp().log(), x.abs().log1p(), x.relu().log()], 1),
    "angles of far positions": lambda x: torch.cat([(x * 2**18).cos(), (x * 2**18).sin()], 1),
    "roundings": lambda x: (x * 4).floor() + (x * 4).long() + x.clamp(-0.5, 0.2) + (1 - x) ** 3,
    "norms": lambda x: functional.layer_norm(x, [90]) * x.std(-1, keepdim=True) + x.softmax(-1),
    "other axes": lambda x: x.view(-1, 3, 5, 6).mean((1, 3)).repeat(1, 2).view(-1, 2, 5).mT.amax(1),
    "products": lambda x: (
        functional.linear(x, WEIGHT.to(x))[:, :4].view(-1, 2, 2) @ x.view(-1, 2, 45)
    ),
    "lookup": lambda x: functional.embedding((x[:, :2].abs() * 2).clamp(max=6).long(), TABLE).to(x),
    "lookup of one value": lambda x: WEIGHT[0][(x[:, :5].abs() * 9).long()].to(x),
    "complex numbers": rotated,
    "routing": routed,
    "in place": in_place,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_equals_torch(name):
    rows = torch.randn(20, 90)
    expected = FUNCTIONS[name](rows.double()).flatten(1).float()
    torch.testing.assert_close(compiled(FUNCTIONS[name], rows), expected, rtol=1e-5, atol=2e-5)


def test_a_model_in_16_bits_is_computed_in_float32():
    rows = torch.randn(3, 90).bfloat16()
    actual = compiled(lambda x: functional.linear(x, WEIGHT).softmax(-1), rows)
    torch.testing.assert_close(actual, (rows.float() @ WEIGHT.float().T).softmax(-1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.silu(x[:, :16384]) * x[:, 16384:],
        lambda x: functional.layer_norm(x.view(-1, 32, 1024), [1024]),
        lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(),
        lambda x: (y := x * 2)[:, :16384] + y[:, 16384:],
    ],
    ids=["pointwise", "by head", "whole row", "across parts"],
)
def test_a_wide_row_is_right_whether_or_not_it_can_be_split(function):
    rows = torch.randn(2, 32768)
    with threads(3):
        actual = compiled(function, rows)
    torch.testing.assert_close(actual, function(rows.double()).flatten(1).float())


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.cumsum(1), "it uses cumsum"),
        (lambda x: x.sort()[0], "it uses sort"),
        (lambda x: x if x.sum() > 0 else -x, "its control flow depends on the token"),
        (lambda x: torch.zeros(1, 4).add_(x), "it writes to a constant"),
        (lambda x: x.long() & 2, "bitwise_and of numbers"),
        (lambda x: torch.logical_and(x, x), "logical_and of numbers"),
        (lambda x: x.div(2, rounding_mode="floor"), "div with rounding"),
    ],
)
def test_what_has_no_compiled_form_is_named(function, cause):
    with pytest.raises(NotImplementedError, match=cause):
        compiled(function, torch.randn(2, 4))
