"""Paged attention, in Triton and in plain torch, against the formula in float64."""

import os
import subprocess
import sys

import pytest
import torch

from tests.kernels.formulas import SCALE, attention
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.attention import AttentionInputs
from tokenwire_backends.transformers.batch import ForwardBatch
from tokenwire_backends.transformers.gpu.attention import TritonOperators
from tokenwire_backends.transformers.ops import Operators
from tools.workspace import ROOT

pytestmark = pytest.mark.usefixtures("triton")

LENGTH = 150
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# Each step gives the end of two sequences' chunks. They cover a prefill beside a decode, a prefill
# that follows a history, drafts, and a lone decode whose history is split.
STEPS = [(1, 70), (2, 71), (100, 72), (107, 140), (108, 149), (108, 150), (150, 150)]


@pytest.mark.parametrize("kind", [TritonOperators, Operators])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_size", "value_size", "limit", "soft_cap", "has_sinks", "half"),
    [
        (4, 2, 64, 64, {}, None, False, False),
        (4, 1, 128, 128, {}, None, False, True),
        (1, 1, 24, 88, {"window": 70}, None, True, False),
        (7, 1, 8, 16, {"window": 21}, 1.5, False, False),
        (4, 2, 32, 32, {}, 3.0, True, False),
        (2, 1, 16, 16, {"chunk": 36}, None, False, False),
    ],
)
def test_attention_equals_the_formula(
    device, dtype, kind, heads, kv_heads, key_size, value_size, limit, soft_cap, has_sinks, half
):
    window, chunk = limit.get("window"), limit.get("chunk")
    torch.manual_seed(0)
    dtype = torch.float16 if half else dtype
    shapes = [(heads, key_size), (kv_heads, key_size), (kv_heads, value_size)]
    sequences = [[torch.randn(LENGTH, *shape).to(dtype) for shape in shapes] for _ in range(2)]
    sinks = torch.randn(heads).to(dtype) + 3 if has_sinks else None
    expected = [attention(*tensors, window, soft_cap, sinks, chunk) for tensors in sequences]

    operators, tables = kind(dtype, device), torch.randperm(20).view(2, 10).tolist()
    operators.blocks.resize(20)
    # What an earlier owner left in the KV blocks must not affect the result.
    for tensor in operators._kv(1, AttentionInputs(*sequences[0], SCALE)):
        tensor.fill_(torch.nan)
    for starts, stops in zip([(0, 0), *STEPS], STEPS, strict=False):
        chunks = [(n, range(starts[n], stops[n])) for n in range(2) if stops[n] > starts[n]]
        operators.begin(
            ForwardBatch([Segment(n, ids.start, ids, 0, "", tables[n]) for n, ids in chunks])
        )
        packed = [torch.cat([sequences[n][part][ids] for n, ids in chunks]) for part in range(3)]
        # A model passes these tensors with the heads outermost.
        packed = [each.to(device).transpose(0, 1).contiguous().transpose(0, 1) for each in packed]
        options = (SCALE, window, soft_cap, sinks.to(device) if has_sinks else None, chunk)
        actual = operators.attention(AttentionInputs(*packed, *options)).cpu()
        wanted = torch.cat([expected[n][ids] for n, ids in chunks])
        errors = (actual - wanted).flatten(1).norm(dim=1) / wanted.flatten(1).norm(dim=1)
        assert errors.max() < TOLERANCES[dtype] * (1 if kind is TritonOperators else 3)


@pytest.mark.parametrize("kind", [TritonOperators, Operators])
@pytest.mark.parametrize("window", [None, 90])
def test_the_tokens_of_a_bidirectional_range_attend_to_each_other(device, dtype, kind, window):
    torch.manual_seed(0)
    tensors = [torch.randn(LENGTH, heads, 32).to(dtype) for heads in (4, 2, 2)]
    blocks = [range(3, 9), range(40, 125)]
    expected = attention(*tensors, window, None, None, None, blocks)
    operators = kind(dtype, device)
    operators.blocks.resize(10)
    for ids in (range(9), range(9, 30), range(30, LENGTH)):
        operators.begin(ForwardBatch([Segment(0, ids.start, ids, 0, "", range(9, -1, -1), blocks)]))
        inputs = AttentionInputs(*(each[ids].to(device) for each in tensors), SCALE, window)
        error = (operators.attention(inputs).cpu() - expected[ids]).norm() / expected[ids].norm()
        assert error < TOLERANCES[dtype]


def test_the_kernels_compile_for_real_gpus(tmp_path):
    """The interpreter accepts code that the compiler does not, and has no limit on memory."""
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.cross_compile"]
    lines = subprocess.check_output(command, env=variables, cwd=ROOT, text=True).splitlines()
    kernels = [line.split() for line in lines]
    assert {name for name, _ in kernels} == {"store_kv", "attend", "merge_splits"}
    # This is what one program may have on the cards with the least, such as an L4 or an A10.
    assert max(int(shared_bytes) for _, shared_bytes in kernels) <= 99 * 1024
