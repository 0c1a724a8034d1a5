"""The convolution and the recurrence of a mixer, which update each sequence's state in place."""

from typing import NamedTuple

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.isa import PANEL, fma
from tokenwire_backends.transformers.cpu.compiler.tiles import Pointer, Rows
from tokenwire_backends.transformers.cpu.kernels.launch import Batch, ceil_div, kernel

_CHANNELS, _CHANNELS_PER_TASK = 32, 1024
# A task of the recurrence keeps this many columns of a state in the first cache for all its tokens.
COLUMNS = max(PANEL, 32)


class Convolution(NamedTuple):
    inputs: Rows
    output: Rows
    states: Rows  # A slot's row is [tap][channel], and holds the last inputs, oldest first.
    weights: Rows  # Each tap has a row.
    bias: Pointer
    channels: int
    taps: int


@kernel(lambda layer, batch: (ceil_div(layer.channels, _CHANNELS_PER_TASK), batch.sequence_count))
def convolve(layer: Convolution, batch: Batch, part: int, index: int, _: Pointer) -> None:
    span, past = batch.sequences[index], layer.taps - 1
    state, start = layer.states[span.slot], part * _CHANNELS_PER_TASK
    end = min(start + _CHANNELS_PER_TASK, layer.channels)
    for token in range(span.tokens):
        for first in range(start, end, _CHANNELS):
            sums = tl.load(layer.bias + first, _CHANNELS, end - first)
            for tap in range(max(past - span.position - token, 0), layer.taps):
                source = layer.inputs[span.first_row + token + tap - past]
                if token + tap < past:
                    source = state + (token + tap) * layer.channels
                weights = tl.load(layer.weights[tap] + first, _CHANNELS, end - first)
                sums = fma(weights, tl.load(source + first, _CHANNELS, end - first), sums)
            tl.store(layer.output[span.first_row + token] + first, sums, end - first)
    # The drafts' states come first, since they may need what the sequence's own still holds.
    for tokens in range(span.tokens, 0, -1):
        slot = batch.draft_slots[span.first_row + tokens - 1]
        target = state if slot < 0 else layer.states[slot]
        for tap in range(past):
            source = layer.inputs[span.first_row + tokens + tap - past]
            if tokens + tap < past:
                source = state + (tokens + tap) * layer.channels
            tl.copy(target + (tap * layer.channels + start), source + start, end - start)
        if slot < 0:
            return


class Recurrence(NamedTuple):
    """The arguments of `Operators.recurrence`, with decays in the place of their logarithms."""

    queries: Rows
    keys: Rows
    values: Rows
    decays: Rows
    rates: Rows
    output: Rows
    states: Rows  # A slot's row is [head][part][key feature][column].
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    decay_keys: int  # A head has a decay for each key feature, or this is 1.
    decays_by_value: bool
    has_rates: bool


@kernel(
    lambda layer, batch: (layer.heads * ceil_div(layer.value_size, COLUMNS), batch.sequence_count)
)
def recur(layer: Recurrence, batch: Batch, task: int, index: int, _: Pointer) -> None:
    span, size = batch.sequences[index], layer.key_size
    head, part = divmod(task, ceil_div(layer.value_size, COLUMNS))
    state = layer.states[span.slot] + task * size * COLUMNS
    first, count = head * layer.value_size + part * COLUMNS, layer.value_size - part * COLUMNS
    key_start = head // (layer.heads // layer.key_heads) * size
    decay_width = layer.value_size if layer.decays_by_value else 1
    decay_stride = decay_width if layer.decay_keys > 1 else 0
    if not span.position:
        for feature in range(size):
            tl.store(state + feature * COLUMNS, tl.full(1, COLUMNS, 0.0))
    for row in range(span.first_row, span.first_row + span.tokens):
        query, key = layer.queries[row] + key_start, layer.keys[row] + key_start
        decays = layer.decays[row] + head * layer.decay_keys * decay_width
        value = tl.load(layer.values[row] + first, COLUMNS, count)
        if layer.has_rates:
            for feature in range(size):
                weight = -key[feature] * decays[feature * decay_stride]
                value = fma(weight, tl.load(state + feature * COLUMNS, COLUMNS), value)
            value *= layer.rates[row][head]
        output, slot = tl.full(1, COLUMNS, 0.0), batch.draft_slots[row]
        target = state if slot < 0 else layer.states[slot] + task * size * COLUMNS
        for feature in range(size):
            if layer.decays_by_value:
                decay = tl.load(decays + (feature * decay_stride + part * COLUMNS), COLUMNS, count)
            else:
                decay = tl.full(1, COLUMNS, decays[feature * decay_stride])
            line = target + feature * COLUMNS
            tl.prefetch(line + size * COLUMNS, COLUMNS)  # The next task's state follows this one's.
            updated = fma(key[feature], value, tl.load(state + feature * COLUMNS, COLUMNS) * decay)
            tl.store(line, updated)
            output = fma(query[feature], updated, output)
        tl.store(layer.output[row] + first, output, count)
        state = target
