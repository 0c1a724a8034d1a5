"""Paged attention, against the formula in float64."""

import pytest
import torch

from tests.kernels.cases import error, in_chunks, threads, with_cache
from tests.kernels.formulas import SCALE, attention
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.attention import AttentionInputs
from tokenwire_backends.transformers.batch import ForwardBatch

LENGTH = 530  # A history this long has three partitions.


@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_size", "value_size", "dtype", "options"),
    [
        (6, 2, 16, 64, torch.float32, {}),
        (2, 2, 24, 88, torch.float16, {"sinks": torch.tensor([3, 200], dtype=torch.bfloat16) / 50}),
        (7, 1, 8, 5, torch.float32, {"window": 21, "soft_cap": 1.5}),
        (1, 1, 16, 16, torch.float32, {"chunk": 300}),
    ],
)
def test_attention_is_right_and_has_the_same_bits_however_it_is_cut(
    heads, kv_heads, key_size, value_size, dtype, options
):
    shapes = [(heads, key_size), (kv_heads, key_size), (kv_heads, value_size)]
    tensors, operators = (
        [torch.randn(2, LENGTH, *shape) for shape in shapes],
        with_cache(dtype=dtype),
    )

    def attend(operators, *chunk):
        return operators.attention(AttentionInputs(*chunk, SCALE, **options))

    # What an earlier owner left in the KV blocks must not affect the result.
    in_chunks(operators, attend, [each * torch.nan for each in tensors], [LENGTH])
    with threads(1):
        whole = in_chunks(operators, attend, tensors, [LENGTH])
    expected = torch.cat(
        [attention(*sequence, **options) for sequence in zip(*tensors, strict=True)]
    )
    assert error(whole, expected) < (1e-5 if dtype == torch.float32 else 3e-3)
    in_chunks(operators, attend, [each * torch.nan for each in tensors], [LENGTH])
    # With fewer spans than threads, each partition is a task of its own.
    with threads(3):
        stops = [1, 70, 71, 254, 258, 259, 515, 520, 529, LENGTH]
        assert in_chunks(operators, attend, tensors, stops, [1]).equal(whole[LENGTH:])


@pytest.mark.parametrize("window", [None, 30])
def test_the_tokens_of_a_bidirectional_range_attend_to_each_other(window):
    tensors, operators = [torch.randn(300, heads, 16) for heads in (4, 2, 2)], with_cache()
    blocks = [range(3, 9), range(200, 290)]
    operators.begin(ForwardBatch([Segment(0, 0, range(300), 0, "", range(19), blocks)]))
    actual = operators.attention(AttentionInputs(*tensors, SCALE, window))
    assert error(actual, attention(*tensors, window, blocks=blocks)) < 1e-5


def test_a_huge_sink_leaves_the_values_no_weight():
    ones, operators = torch.ones(1, 1, 16), with_cache()
    operators.begin(ForwardBatch([Segment(0, 0, [0], 0, "", [0])]))
    inputs = AttentionInputs(ones, ones, ones, SCALE, sinks=torch.tensor([200.0]))
    assert operators.attention(inputs).max() < 1e-30


@pytest.mark.parametrize(("table", "slot"), [([0], 0), ([0, 2], 0), ([0, -1], 0), ([0, 1], 3)])
def test_a_batch_cannot_reach_outside_the_pools(table, slot):
    with pytest.raises(ValueError, match="the pool"):
        ForwardBatch([Segment(slot, 16, [1], 1, block_table=table)]).check(blocks=2, slots=3)
