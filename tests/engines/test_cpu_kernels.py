"""The C++ kernels against torch in float64, for each instruction set that this CPU can run."""

import os
import platform
import re
import subprocess
from functools import cache, partial
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.cpu.attention import NativeKvPool
from tokenwire_backends.transformers.cpu.compiler import KERNELS, Compiler
from tokenwire_backends.transformers.cpu.library import Library
from tokenwire_backends.transformers.cpu.linear import GroupedLinear, NativeLinear
from tokenwire_backends.transformers.cpu.memory import Arena
from tokenwire_backends.transformers.kv_pool import AttentionInputs
from tokenwire_backends.transformers.linear import TorchInt8Linear

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="this is not an x86 CPU")


@cache
def compiled_for(cpu):
    with mock.patch.dict(
        os.environ, {"TOKENWIRE_CXXFLAGS": "" if cpu == "native" else f"-march={cpu}"}
    ):
        return Library(Compiler(None))


@pytest.fixture(params=["native", *(pytest.param(c, marks=x86) for c in ("haswell", "x86-64"))])
def library(request):
    if request.param == "haswell" and "AVX" not in torch.backends.cpu.get_cpu_capability():
        pytest.skip("this CPU has no AVX2")
    torch.manual_seed(0)
    return compiled_for(request.param)


def layer_of(library, weight, bias=None, quantize=None):
    return NativeLinear(
        weight, bias, torch.float32, library=library, arena=Arena(), quantize=quantize
    )


def error(actual, expected):
    """Return the largest relative error of any row."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize(
    ("stored", "quantize", "tolerance"),
    [
        *((name, None, 1e-6) for name in ("float32", "bfloat16", "float16")),
        ("float32", "int8", 0.02),
    ],
)
@pytest.mark.parametrize(("columns", "depth"), [(64, 64), (70, 33), (300, 200)])
def test_a_linear_layer(library, stored, quantize, tolerance, columns, depth):
    weight = torch.randn(columns, depth).to(getattr(torch, stored)).float()
    rows, bias = torch.randn(135, depth), torch.randn(columns)
    layer = layer_of(library, weight, bias, quantize)
    assert layer.format == (quantize or stored)
    whole = layer(rows)
    assert error(whole, rows.double() @ weight.double().T + bias) < tolerance
    assert error(layer.weight, weight) < max(tolerance, 1e-5)
    for count in range(8):
        assert layer(rows[:count]).equal(whole[:count])


def test_each_group_of_rows_goes_through_its_own_layer(library):
    weights, biases, rows = torch.randn(5, 70, 33), torch.randn(5, 70), torch.randn(135, 33)
    weights[0] = weights[0].bfloat16()  # This one alone would be stored in another format.
    pack = partial(NativeLinear, dtype=torch.float32, library=library, arena=Arena(), quantize=None)
    grouped = GroupedLinear(weights, biases, pack)
    choices, counts = torch.tensor([0, 2, 4]), torch.tensor([1, 130, 4])
    chosen = choices.repeat_interleave(counts)
    expected = (weights[chosen].double() @ rows.double()[..., None])[..., 0] + biases[chosen]
    assert error(grouped(rows, choices, counts.cumsum(0)), expected) < 1e-6
    with pytest.raises(ValueError, match="a layer that is not there"):
        grouped(rows, choices + 1, counts.cumsum(0))


def test_an_outlier_does_not_drown_the_inputs_beside_it(library):
    weight, rows = torch.randn(128, 512), torch.randn(16, 512)
    rows[:, 7], weight[:, 7] = 30, 0
    expected = rows.double() @ weight.double().T
    assert error(layer_of(library, weight, quantize="int8")(rows), expected) < 0.02
    assert error(TorchInt8Linear(weight, None, torch.float32)(rows), expected) < 0.02


def test_the_largest_integers_do_not_saturate(library):
    """A lone value is rotated into a whole group of the largest magnitude."""
    ones = torch.cat([torch.eye(64), -torch.eye(64)])
    assert error(layer_of(library, ones, quantize="int8")(ones), ones @ ones.T) < 0.015


def test_zeros_stay_zeros_and_a_nan_spoils_only_its_row(library):
    rows = torch.zeros(3, 128)
    rows[1, 70] = torch.nan
    output = layer_of(library, torch.randn(20, 128).triu(15), quantize="int8")(rows)
    assert output[1].isnan().all()
    assert not output[::2].any()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_size", "value_size", "window"),
    [(6, 2, 64, 64, None), (2, 2, 24, 88, None), (7, 1, 128, 16, 21)],
)
def test_paged_attention(library, dtype, tolerance, heads, kv_heads, key_size, value_size, window):
    length, shapes = 150, [(heads, key_size), (kv_heads, key_size), (kv_heads, value_size)]
    tensors = [torch.randn(2, length, *shape) for shape in shapes]
    distance = torch.arange(length)[:, None] - torch.arange(length)
    expected = scaled_dot_product_attention(
        *(tensor.double().transpose(1, 2) for tensor in tensors),
        attn_mask=(distance >= 0) & (distance < (window or length)),
        scale=0.2,
        enable_gqa=True,
    ).transpose(1, 2)

    pool, tables = NativeKvPool(library, dtype), torch.randperm(20).view(2, 10).tolist()
    pool.resize(320)

    def attend(start, stop, inputs):
        ids = range(start, stop)
        pool.begin([Segment(0, start, ids, 0, block_table=table) for table in tables])
        chunk = (tensor[:, start:stop].flatten(0, 1) for tensor in inputs)
        return pool.attend(AttentionInputs(*chunk, 0.2, window)).unflatten(0, (2, -1))

    # What an earlier owner left in the KV blocks must not affect the result.
    attend(0, length, [tensor * torch.nan for tensor in tensors])
    for start, stop in [(0, 1), (1, 70), (70, 71), (71, 75), (75, length)]:
        assert error(attend(start, stop, tensors), expected[:, start:stop]) < tolerance


def test_sinks_in_16_bits_take_their_share_of_the_attention(library):
    """With one token, whose score is 0, a head's output is its value over 1 + exp(sink)."""
    pool, values = NativeKvPool(library, torch.float32), torch.randn(1, 4, 16)
    sinks, zeros = torch.tensor([-2, 0, 3, 200], dtype=torch.bfloat16), torch.zeros(1, 4, 16)
    pool.resize(16)
    pool.begin([Segment(0, 0, [0], 0, block_table=[0])])
    actual = pool.attend(AttentionInputs(zeros, zeros, values, 0.2, sinks=sinks))
    torch.testing.assert_close(actual, values / (1 + sinks.float().exp()[:, None]))


@x86
@pytest.mark.parametrize("cpu", ["cascadelake", "alderlake"])
def test_the_kernels_are_valid_code_for_a_cpu_with_vnni(cpu):
    command = ["c++", "-std=c++17", "-fopenmp", f"-march={cpu}", KERNELS / "library.cpp"]
    subprocess.run([*command, "-fsyntax-only"], check=True)
    source = subprocess.check_output([*command, "-E", "-P"], text=True)
    assert re.search(r'int8_instructions = "AVX\S* ?VNNI"', source)


@pytest.mark.parametrize("block_table", [[0], [0, 2]])
def test_a_block_table_cannot_reach_outside_the_pool(block_table):
    pool = NativeKvPool(compiled_for("native"), torch.float32)
    pool.resize(32)
    with pytest.raises(ValueError, match="does not cover its sequence"):
        pool.begin([Segment(0, 16, [1], 1, block_table=block_table)])
