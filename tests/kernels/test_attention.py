"""Paged attention, against the formula in float64."""

import pytest
import torch

from tests.kernels.cases import error, in_chunks, threads, with_cache
from tests.kernels.formulas import SCALE, attention
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.attention import AttentionInputs
from tokenwire_backends.transformers.batch import ForwardBatch

LENGTH = 530  # A history this long has three partitions.
# Rounding a normal vector to 8 bits changes it by 0.7%, and attention rounds four things.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.int8: 0.06}


@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_size", "value_size", "dtype", "options"),
    [
        (6, 2, 16, 64, torch.float32, {}),
        (2, 2, 24, 88, torch.float16, {"sinks": torch.tensor([3, 200], dtype=torch.bfloat16) / 50}),
        (7, 1, 8, 5, torch.float32, {"window": 21, "soft_cap": 1.5}),
        (1, 1, 16, 16, torch.float32, {"chunk": 300}),
        (6, 2, 128, 128, torch.int8, {}),
        (2, 2, 24, 88, torch.int8, {"sinks": torch.tensor([0.06, 4])}),
        (7, 1, 8, 5, torch.int8, {"window": 21, "soft_cap": 1.5}),
        (1, 1, 80, 96, torch.int8, {"chunk": 300}),
        (2, 1, 576, 512, torch.int8, {"window": 301, "soft_cap": 3.0}),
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
    assert error(whole, expected) < TOLERANCES[dtype]
    in_chunks(operators, attend, [each * torch.nan for each in tensors], [LENGTH])
    # With fewer tasks than threads, each partition is a task of its own.
    with threads(3):
        stops = [1, 70, 71, 254, 258, 259, 515, 520, 529, LENGTH]
        assert in_chunks(operators, attend, tensors, stops, [1]).equal(whole[LENGTH:])


def attend_at(operators, start, tensors, table, window=None):
    operators.begin(ForwardBatch([Segment(0, start, range(len(tensors[0])), 0, "", table)]))
    return operators.attention(AttentionInputs(*tensors, SCALE, window))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
@pytest.mark.parametrize("kept", [80, 81, 86, 95])
def test_a_copied_block_goes_on_as_if_its_later_tokens_had_never_been(dtype, kept):
    tensors, operators = (
        [torch.randn(120, heads, 32) for heads in (2, 1, 1)],
        with_cache(dtype=dtype),
    )
    expected = attend_at(operators, 0, tensors, range(8))
    rejected = [each[kept:].clone() for each in tensors]
    for wrong in (1e4, torch.nan):
        attend_at(operators, kept, [each * wrong for each in rejected], range(8))
        operators.blocks.copy(5, 9)
        for table in ([*range(5), 9, 10, 11], range(8)):
            first = attend_at(operators, kept, [each[:1] for each in rejected], table)
            rest = attend_at(operators, kept + 1, [each[1:] for each in rejected], table)
            assert torch.cat([first, rest]).equal(expected[kept:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_the_blocks_before_a_window_may_hold_anything(dtype):
    tensors, operators = (
        [torch.randn(150, heads, 32) for heads in (2, 1, 1)],
        with_cache(dtype=dtype),
    )
    expected = attend_at(operators, 0, tensors, range(10), window=25)
    attend_at(operators, 0, [each[:112] * torch.nan for each in tensors], range(10), window=25)
    actual = attend_at(operators, 140, [each[140:] for each in tensors], range(10), window=25)
    assert actual.equal(expected[140:])


@pytest.mark.parametrize(("bias", "spread"), [(0, 0), (300, 0), (100, 10), (0, 10)])
def test_keys_with_biases_and_outliers_keep_their_detail_in_8_bits(bias, spread):
    """As in Qwen's keys, a few features are far larger than the rest, and turn slowly with RoPE."""
    queries, keys, values = (torch.randn(LENGTH, heads, 128) for heads in (2, 1, 1))
    angles = torch.arange(LENGTH)[:, None, None] * torch.tensor([1e-4, 1e-5])
    sizes = bias + spread * torch.randn(LENGTH, 1, 2)
    keys[..., :4] += torch.cat([sizes * angles.cos(), sizes * angles.sin()], 2)
    queries[..., :4] /= 20
    tensors = queries / 2, keys, values
    actual, expected = (
        attend_at(with_cache(dtype=torch.int8), 0, tensors, range(34)),
        attention(*tensors),
    )
    assert (actual - expected).norm() / expected.norm() < 0.025


def test_heads_beyond_the_kernels_memory_are_refused():
    for shapes in ([(1, 1025)] * 3, [(257, 8), (1, 8), (1, 8)]):
        with pytest.raises(NotImplementedError, match="too large"):
            attend_at(with_cache(), 0, [torch.ones(1, *shape) for shape in shapes], [0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("window", [None, 30])
def test_the_tokens_of_a_bidirectional_range_attend_to_each_other(window, dtype):
    tensors, operators = (
        [torch.randn(300, heads, 16) for heads in (4, 2, 2)],
        with_cache(dtype=dtype),
    )
    blocks = [range(3, 9), range(200, 290)]
    operators.begin(ForwardBatch([Segment(0, 0, range(300), 0, "", range(19), blocks)]))
    actual = operators.attention(AttentionInputs(*tensors, SCALE, window))
    assert error(actual, attention(*tensors, window, blocks=blocks)) < TOLERANCES[dtype]


def test_a_huge_sink_leaves_the_values_no_weight():
    ones, operators = torch.ones(1, 1, 16), with_cache()
    operators.begin(ForwardBatch([Segment(0, 0, [0], 0, "", [0])]))
    inputs = AttentionInputs(ones, ones, ones, SCALE, sinks=torch.tensor([200.0]))
    assert operators.attention(inputs).max() < 1e-30


@pytest.mark.parametrize(("table", "slot"), [([0], 0), ([0, 2], 0), ([0, -1], 0), ([0, 1], 3)])
def test_a_batch_cannot_reach_outside_the_pools(table, slot):
    with pytest.raises(ValueError, match="the pool"):
        ForwardBatch([Segment(slot, 16, [1], 1, block_table=table)]).check(blocks=2, slots=3)
