"""Linear layers, experts and LoRAs, against torch in float64."""

import pytest
import torch

from tests.kernels.cases import TWO_LORAS, alike_in_any_batch, error, with_cache
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.batch import ForwardBatch, Lora
from tokenwire_backends.transformers.cpu.compiler.isa import IS_MODERN
from tokenwire_backends.transformers.cpu.experts import GroupedLinear
from tokenwire_backends.transformers.cpu.linear import PackedLinear
from tokenwire_backends.transformers.cpu.matrices import Packer
from tokenwire_backends.transformers.cpu.operators import CpuOperators
from tokenwire_backends.transformers.ops import Operators


def int8(weight):
    return PackedLinear(weight, None, Packer("int8"))


@pytest.mark.parametrize(
    ("stored", "quantize", "tolerance"),
    [
        *((name, None, 1e-6) for name in ("float32", "bfloat16", "float16")),
        ("float32", "int8", 0.02),
    ],
)
@pytest.mark.parametrize(("columns", "depth"), [(64, 64), (70, 33), (130, 2100)])
def test_a_linear_layer(stored, quantize, tolerance, columns, depth):
    weight = torch.randn(columns, depth).to(getattr(torch, stored)).float()
    rows, bias = torch.randn(75, depth), torch.randn(columns)
    layer = PackedLinear(weight, bias, Packer(quantize))
    assert layer.format.name == (quantize or stored) or (stored == "float16" and not IS_MODERN)
    whole = alike_in_any_batch(layer, rows)
    assert error(whole, rows.double() @ weight.double().T + bias) < tolerance
    if depth < 100:
        assert error(layer.weight, weight) < max(tolerance, 1e-5)


@pytest.mark.parametrize("inputs_per_token", [1, 2])
def test_each_pick_goes_through_its_own_expert(inputs_per_token):
    weights, biases = torch.randn(5, 70, 33), torch.randn(5, 70)
    weights[0] = weights[0].bfloat16()  # This one alone would be stored in another format.
    experts = GroupedLinear(5, weights.__getitem__, biases, Packer())
    # One expert has more rows than a task takes, and one has none.
    choices = torch.stack([torch.full([135], 2), torch.tensor([0, 4, 3]).repeat(45)], 1)
    rows = torch.randn(135, inputs_per_token, 33)
    expected = (weights[choices].double() @ rows.double()[..., None])[..., 0] + biases[choices]
    assert error(whole := experts(rows, choices), expected) < 1e-6
    assert experts(rows[7:8], choices[7:8]).equal(whole[7:8])


def test_a_router_that_names_no_expert_spoils_only_its_row():
    weights, rows = torch.randn(2, 70, 33), torch.randn(4, 1, 33)
    choices = torch.tensor([[torch.nan], [1e9], [-3], [1]])
    output = GroupedLinear(2, weights.__getitem__, None, Packer())(rows, choices)
    assert error(output[3], rows[3] @ weights[1].T) < 1e-5


def test_an_outlier_does_not_drown_the_inputs_beside_it():
    weight, rows = torch.randn(128, 512), torch.randn(16, 512)
    rows[:, 7], weight[:, 7] = 30, 0
    assert error(int8(weight)(rows), rows.double() @ weight.double().T) < 0.02


def test_the_largest_integers_do_not_saturate():
    """A lone value is rotated into a whole group of the largest magnitude."""
    ones = torch.cat([torch.eye(64), -torch.eye(64)])
    assert error(int8(ones)(ones), ones @ ones.T) < 0.015


def test_zeros_stay_zeros_and_a_nan_spoils_only_its_row():
    rows = torch.zeros(3, 128)
    rows[1, 70] = torch.nan
    output = int8(torch.randn(20, 128).triu(15))(rows)
    assert output[1].isnan().all()
    assert not output[::2].any()


@pytest.mark.parametrize("kind", [CpuOperators, Operators])
def test_each_row_gets_its_own_lora_or_none(kind):
    down, up, rows, base = (
        torch.randn(shape) for shape in ((11, 70), (11, 300), (9, 70), (9, 300))
    )
    operators = with_cache(kind)
    segments = [Segment(0, 0, range(3), 0, name, [0]) for name in ("b", "", "a")]
    operators.begin(ForwardBatch(segments, TWO_LORAS))
    output = operators.add_lora(Lora(down, up, [0, 3, 11]), rows, base.clone())
    assert error(output[:3], base[:3] + rows[:3].double() @ (down[3:].T @ up[3:]).double()) < 1e-6
    assert output[3:6].equal(base[3:6])
    assert error(output[6:], base[6:] + rows[6:].double() @ (down[:3].T @ up[:3]).double()) < 1e-6
