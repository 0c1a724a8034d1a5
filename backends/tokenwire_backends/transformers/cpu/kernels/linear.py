"""The matrix product, for weights in any format. Layers that read one input share a grid."""

from typing import Any, NamedTuple

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.arguments import Table
from tokenwire_backends.transformers.cpu.compiler.isa import PANEL
from tokenwire_backends.transformers.cpu.compiler.tiles import Pointer, Rows
from tokenwire_backends.transformers.cpu.kernels.formats import GROUP, Format, float32
from tokenwire_backends.transformers.cpu.kernels.launch import Batch, ceil_div, jit, kernel

ROWS_PER_TASK = 64  # The totals of these rows and one tile of weights fit in the first cache.
_GROUPS_PER_TASK = 32
_PREFETCH_BYTES = 2048  # One row reads this far ahead, and several read twice as far.


class Packing(NamedTuple):
    format: Format
    weights: Rows
    in_features: int
    out_features: int
    tiles: Pointer  # Tiles are ordered by panel and then by group. They start as zeros.


@kernel(lambda layer, _: (1, ceil_div(layer.out_features, PANEL)))
def pack(layer: Packing, _: Batch, __: int, panel: int, scratch: Pointer) -> None:
    groups = ceil_div(layer.in_features, GROUP)
    for column in range(min(PANEL, layer.out_features - panel * PANEL)):
        row = layer.weights[panel * PANEL + column]
        for group in range(groups):
            weights = tl.load(row + group * GROUP, GROUP, layer.in_features - group * GROUP)
            tile = layer.tiles + (panel * groups + group) * layer.format.tile_bytes
            layer.format.pack(weights, tile, column)


class Preparation(NamedTuple):
    format: Format
    inputs: Rows
    in_features: int
    prepared: Pointer  # This takes the inputs in the format's own form, by group and then by row.


@jit
def row_parts(layer: Any) -> int:
    return ceil_div(layer.in_features, GROUP * _GROUPS_PER_TASK)


@jit
def prepare_row(layer: Any, source: Pointer, row: int, rows: int, part: int) -> None:
    """`layer` has the fields of a `Preparation`."""
    groups = ceil_div(layer.in_features, GROUP)
    for group in range(part * _GROUPS_PER_TASK, min((part + 1) * _GROUPS_PER_TASK, groups)):
        values = tl.load(source + group * GROUP, GROUP, layer.in_features - group * GROUP)
        target = layer.prepared + (group * rows + row) * layer.format.input_words
        layer.format.prepare(values, target)


@kernel(lambda layer, batch: (row_parts(layer), batch.rows))
def prepare(layer: Preparation, batch: Batch, part: int, row: int, _: Pointer) -> None:
    prepare_row(layer, layer.inputs[row], row, batch.rows, part)


class Projection(NamedTuple):
    tiles: Pointer
    bias: Pointer  # The bias is padded to whole panels.
    output: Rows
    out_features: int


class Product(NamedTuple):
    format: Format
    prepared: Pointer
    groups: int
    panels: int
    projections: Table[Projection]


@kernel(lambda product, batch: (ceil_div(batch.rows, ROWS_PER_TASK), product.panels))
def multiply(product: Product, batch: Batch, block: int, panel: int, totals: Pointer) -> None:
    index = 0
    while panel * PANEL >= product.projections[index].out_features:
        panel -= ceil_div(product.projections[index].out_features, PANEL)
        index += 1
    layer, first = product.projections[index], block * ROWS_PER_TASK
    rows = RowRange(first, min(ROWS_PER_TASK, batch.rows - first), batch.rows)
    multiply_panel(product, layer.tiles, layer.bias, panel, rows, totals)
    for row in range(rows.size):
        target = layer.output[first + row] + panel * PANEL
        tl.store(target, tl.load(totals + row * PANEL, PANEL), layer.out_features - panel * PANEL)


class RowRange(NamedTuple):
    first: int
    size: int
    total: int  # This many rows were prepared.


class _Rows(NamedTuple):
    """The rows that one tile is multiplied by."""

    size: int
    inputs: Pointer
    totals: Pointer
    # Each row fetches its share of a later tile, so that memory and arithmetic overlap.
    ahead: Pointer
    share: int


@jit
def multiply_panel(
    product: Any, tiles: Pointer, bias: Pointer, panel: int, own: RowRange, totals: Pointer
) -> None:
    """Leave one panel's outputs in `totals`. `product` has the first fields of a `Product`."""
    format, wide = product.format, totals + ROWS_PER_TASK * PANEL
    for row in range(own.size):
        tl.store(totals + row * PANEL, tl.load(bias + panel * PANEL, PANEL))
    distance = max(_PREFETCH_BYTES * min(own.size, 2), format.tile_bytes)
    share = ceil_div(format.tile_bytes, own.size)
    for group in range(product.groups):
        tile = tiles + (panel * product.groups + group) * format.tile_bytes
        inputs = product.prepared + (group * own.total + own.first) * format.input_words
        rows = _Rows(own.size, inputs, totals, tile + distance, share)
        if format.widens and own.size > ROWS_PER_TASK // 2:
            for step in range(format.steps):
                tl.store(wide + step * PANEL, format.unpack(tile, step))
            _multiply_tile(float32(), tl.cast(wide, "int8"), rows)
        else:
            _multiply_tile(format, tile, rows)


@jit
def _multiply_tile(format: Format, tile: Pointer, rows: _Rows) -> None:
    row = _multiply_rows(format, tile, rows, format.height, 0)
    row = _multiply_rows(format, tile, rows, 4, row)
    row = _multiply_rows(format, tile, rows, 3, row)
    row = _multiply_rows(format, tile, rows, 2, row)
    _multiply_rows(format, tile, rows, 1, row)


@jit
def _multiply_rows(format: Format, tile: Pointer, rows: _Rows, height: int, row: int) -> int:
    """Multiply the tile by `height` rows at a time, and return the first row that is left."""
    stride = ceil_div(rows.share * height, format.steps)
    while rows.size - row >= height:
        inputs, totals = rows.inputs + row * format.input_words, rows.totals + row * PANEL
        sums, line = format.start(inputs, height), rows.ahead + row * rows.share
        for step in range(format.steps):
            tl.prefetch(line + step * stride, format.step_bytes, stride)
            sums = format.add(sums, format.unpack(tile, step), inputs + step)
        before = tl.load_rows(totals, height, PANEL, PANEL)
        tl.store_rows(totals, format.finish(before, sums, tile, inputs), PANEL)
        row += height
    return row
