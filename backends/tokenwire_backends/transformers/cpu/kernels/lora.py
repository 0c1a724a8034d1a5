"""Add each row's own LoRA to a layer's output. Rows with no LoRA are not touched."""

from typing import NamedTuple

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.isa import fma
from tokenwire_backends.transformers.cpu.compiler.tiles import Pointer, Rows
from tokenwire_backends.transformers.cpu.kernels.launch import Batch, ceil_div, kernel

_WIDTH = 64
_COLUMNS_PER_TASK = 4 * _WIDTH


class Lora(NamedTuple):
    inputs: Rows
    output: Rows
    shrunk: Rows  # This takes each row's product with its adapter's rows of `down`.
    down: Rows
    up: Rows
    starts: Pointer  # An adapter's rows of `down` and `up` reach from its entry to the next.
    max_rank: int
    in_features: int
    out_features: int


@kernel(lambda layer, batch: (batch.lora_count, layer.max_rank))
def shrink(layer: Lora, batch: Batch, index: int, rank: int, _: Pointer) -> None:
    row, adapter = batch.lora_rows[index]
    if layer.starts[adapter] + rank < layer.starts[adapter + 1]:
        inputs, weights = layer.inputs[row], layer.down[layer.starts[adapter] + rank]
        sums = tl.full(1, _WIDTH, 0.0)
        for first in range(0, layer.in_features, _WIDTH):
            left = layer.in_features - first
            sums = fma(
                tl.load(inputs + first, _WIDTH, left), tl.load(weights + first, _WIDTH, left), sums
            )
        layer.shrunk[row][rank] = tl.reduce(sums, tl.add)


@kernel(lambda layer, batch: (batch.lora_count, ceil_div(layer.out_features, _COLUMNS_PER_TASK)))
def expand(layer: Lora, batch: Batch, index: int, part: int, _: Pointer) -> None:
    row, adapter = batch.lora_rows[index]
    start, stop = layer.starts[adapter], layer.starts[adapter + 1]
    end = min((part + 1) * _COLUMNS_PER_TASK, layer.out_features)
    for first in range(part * _COLUMNS_PER_TASK, end, _WIDTH):
        sums = tl.load(layer.output[row] + first, _WIDTH, end - first)
        for rank in range(stop - start):
            weights = tl.load(layer.up[start + rank] + first, _WIDTH, end - first)
            sums = fma(layer.shrunk[row][rank], weights, sums)
        tl.store(layer.output[row] + first, sums, end - first)
