"""The layouts of quantized checkpoints on their kernels, against the weights that were written."""

import os
from functools import partial

import pytest
import torch

from tests.kernels.cases import alike_in_any_batch, error
from tests.support import quantized_checkpoints as write
from tokenwire_backends.transformers.cpu.linear import PackedLinear
from tokenwire_backends.transformers.cpu.matrices import Packer
from tokenwire_backends.transformers.loading.quantized.methods import reader_for


def gptq(**settings):
    return {"quant_method": "gptq", **settings}, partial(write.gptq, **settings)


def compressed(**weights):
    return write.compressed_settings(**weights), partial(write.compressed, **weights)


def fp8(block, **options):
    settings = {"quant_method": "fp8", "weight_block_size": block if min(block) > 0 else None}
    return settings, partial(write.fp8, block=block, **options)


# Most cases share a format with another, since each format is compiled.
CASES = {
    "gptq": gptq(),
    "gptq by channel": gptq(group_size=-1),
    "gptq whose last group is short": gptq(group_size=256),
    "gptq with zero points": gptq(sym=False),
    "gptq v2 in order of activations": gptq(sym=False, desc_act=True, checkpoint_format="gptq_v2"),
    "gptq of 8 bits": gptq(bits=8),
    "gptq of 8 bits with zero points": gptq(bits=8, sym=False),
    "awq": ({"quant_method": "awq"}, write.awq),
    "packed": compressed(group_size=96, symmetric=False, actorder="group"),
    "packed bytes": compressed(num_bits=8, group_size=128),
    "packed bytes with zero points": compressed(num_bits=8, symmetric=False),
    "bytes": compressed(num_bits=8, pack=False),
    "bytes with zero points": compressed(num_bits=8, symmetric=False, pack=False),
    "mxfp4": (write.compressed_settings(num_bits=4, type="float"), write.mxfp4),
    "fp8 by block": fp8((128, 128)),
    "fp8 by channel": fp8((1, -1), name="weight_scale"),
    "fp8 by tensor": fp8((-1, -1), name="weight_scale"),
    "compressed fp8": (
        write.compressed_settings(type="float", block_structure=[128, 128]),
        partial(write.fp8, name="weight_scale"),
    ),
}
if "HOST_BITS" in os.environ:  # Only FP8 has an operation that no GGUF type has.
    CASES = {"fp8 by block": CASES["fp8 by block"]}


def written(case, shape):
    torch.manual_seed(0)
    settings, writer = CASES[case]
    tensors, weights = writer(shape)
    return reader_for(settings)(dict(tensors)), tensors, weights.double()


@pytest.mark.parametrize("case", CASES)
def test_each_weight_is_the_checkpoints_own(case):
    matrix, _, weights = written(case, (136, 384))
    assert matrix.dequantized().double().equal(weights)
    assert (matrix.read(range(3, 131)) == matrix.read(range(136))[3:131]).all()
    # These rows lose nothing when each 32 of their values are rounded to 8 bits.
    rows, bias = torch.randint(-127, 128, (75, 384)).float(), torch.randn(136)
    order = torch.arange(384) if matrix.input_order is None else matrix.input_order
    rows[:, order[::32]], rows[3] = 127, 127
    layer = PackedLinear(matrix, bias, Packer(), input_order=matrix.input_order)
    whole = alike_in_any_batch(layer, rows)
    assert error(whole, rows.double() @ weights.T + bias) < 2e-6


@pytest.mark.parametrize("case", CASES)
def test_tiles_are_hardly_larger_than_the_file(case):
    matrix, tensors, _ = written(case, (128, 768))
    [tiles] = PackedLinear(matrix, None, Packer()).matrix.tiles
    # A group that spans several blocks repeats its scale in each.
    assert tiles.memory.nbytes < 1.07 * sum(each.nbytes for each in tensors.values())


def test_every_number_of_fp8():
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128).view(torch.float8_e4m3fn).clone()
    codes[:, 127] = 0  # These two are NaN.
    layer = {"weight": codes, "weight_scale": torch.tensor(3.0)}
    matrix = reader_for({"quant_method": "fp8"})(layer)
    assert PackedLinear(matrix, None, Packer())(torch.eye(128)).T.equal(codes.float() * 3)
