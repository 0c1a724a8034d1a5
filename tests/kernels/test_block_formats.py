"""GGUF's quantized types, against the `gguf` package's own dequantizing."""

import os

import numpy as np
import pytest
import torch

from tests.kernels.cases import (
    ONE_FORMAT_OF_EACH_KIND,
    alike_in_any_batch,
    error,
    random_blocks,
)
from tokenwire_backends.transformers.cpu.embedding import dequantized
from tokenwire_backends.transformers.cpu.experts import GroupedLinear
from tokenwire_backends.transformers.cpu.kernels.gguf_formats import GGUF_FORMATS
from tokenwire_backends.transformers.cpu.linear import PackedLinear
from tokenwire_backends.transformers.cpu.matrices import Packer
from tokenwire_backends.transformers.cpu.stored import Stacked

gguf = pytest.importorskip("gguf")
NAMES = [kind.__name__ for kind in GGUF_FORMATS]
if "HOST_BITS" in os.environ:  # The run on the host's best instruction set has them all.
    NAMES = ONE_FORMAT_OF_EACH_KIND


def reference(matrix):
    kind = gguf.GGMLQuantizationType[matrix.format]
    return torch.from_numpy(gguf.dequantize(matrix.read(range(matrix.out_features)), kind)).double()


def exact_inputs(count, width):
    """Return rows that lose nothing when each 16 or 32 of their values are rounded to 8 bits."""
    rows = torch.randint(-127, 128, (count, width // 32, 32)).float()
    rows[..., ::16] = 127
    return (rows * 2.0 ** torch.randint(-9, -3, (count, width // 32, 1))).flatten(1)


@pytest.mark.parametrize("name", NAMES)
def test_each_weight_is_the_files_own(name):
    matrix = random_blocks(name, 70, 768)
    weights, rows, bias = reference(matrix), exact_inputs(75, 768), torch.randn(70)
    assert error(dequantized(matrix), weights) < 1e-7
    # A row of the largest inputs would overflow any sum that is kept in too few bits.
    rows[3] = 127
    layer = PackedLinear(matrix, bias, Packer())
    whole = alike_in_any_batch(layer, rows)
    assert error(whole, rows.double() @ weights.T + bias) < 2e-6


@pytest.mark.parametrize("name", NAMES)
def test_the_largest_integers_do_not_saturate(name):
    for byte in (0xFF, 0x80, 0x7F, 0x77, 0):
        matrix, rows = random_blocks(name, 3, 256, fill=byte), torch.ones(9, 256)
        rows[1] = -1
        expected = rows.double() @ reference(matrix).T
        assert PackedLinear(matrix, None, Packer())(rows).double().allclose(expected, 1e-5, 1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_tiles_are_no_larger_than_the_file(name):
    matrix = random_blocks(name, 128, 512)
    [tiles] = PackedLinear(matrix, None, Packer()).matrix.tiles
    assert tiles.memory.nbytes == matrix.read(range(128)).nbytes


def test_an_outlier_costs_only_its_own_group():
    matrix, rows = random_blocks("Q4_K", 64, 256), exact_inputs(16, 256)
    rows[:, :32], rows[:, 7] = 0, 1000
    expected = rows.double() @ reference(matrix).T
    assert error(PackedLinear(matrix, None, Packer())(rows), expected) < 2e-6


def test_stacked_rows_and_ordered_inputs():
    parts, order = (random_blocks("Q4_0", 40, 64), random_blocks("Q4_0", 30, 64)), np.arange(70)
    np.random.default_rng(0).shuffle(order)
    weights, rows = torch.cat([*map(reference, parts)])[order], exact_inputs(5, 64)
    columns = torch.randperm(64)
    layer = PackedLinear(Stacked(parts, order), None, Packer(), input_order=columns)
    assert error(layer(rows[:, columns.argsort()]), rows.double() @ weights.T) < 1e-6


def test_experts_in_blocks():
    matrices = [random_blocks("Q4_K", 70, 256, seed=seed) for seed in range(3)]
    weights, rows = torch.stack([*map(reference, matrices)]), exact_inputs(40, 256)[:, None]
    choices = torch.arange(80).view(40, 2) % 3
    expected = (weights[choices] @ rows.double()[..., None])[..., 0]
    assert (
        error(GroupedLinear(3, matrices.__getitem__, None, Packer())(rows, choices), expected)
        < 2e-6
    )
