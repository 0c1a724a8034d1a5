"""The matrix product, for weights in any format. Layers that read one input share a grid."""

from typing import Any, NamedTuple

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.arguments import Table
from tokenwire_backends.transformers.cpu.compiler.isa import PANEL
from tokenwire_backends.transformers.cpu.compiler.tiles import Pointer, Rows
from tokenwire_backends.transformers.cpu.kernels.block_formats import BlockFormat
from tokenwire_backends.transformers.cpu.kernels.formats import FloatFormat, Format
from tokenwire_backends.transformers.cpu.kernels.launch import Batch, ceil_div, jit, kernel

ROWS_PER_TASK = 64  # The totals of these rows and one tile of weights fit in the first cache.
_FEATURES_PER_TASK = 2048
_PREFETCH_BYTES = 2048  # One row reads this far ahead, and several read twice as far.


class Packing(NamedTuple):
    format: Format
    weights: Rows
    in_features: int
    out_features: int
    tiles: Pointer  # Tiles are ordered by panel and then by depth. They start as zeros.


@kernel(lambda layer, _: (1, ceil_div(layer.out_features, PANEL)))
def pack(layer: Packing, _: Batch, __: int, panel: int, scratch: Pointer) -> None:
    format = layer.format
    count = ceil_div(layer.in_features, format.depth)
    for index in range(count):
        tile = layer.tiles + (panel * count + index) * format.tile_bytes
        for column in range(min(PANEL, layer.out_features - panel * PANEL)):
            row = layer.weights[panel * PANEL + column]
            format.pack(row, index, layer.in_features - index * format.depth, tile, column)


class Pages(NamedTuple):
    zeros: Pointer
    size: int
    page_size: int


@kernel(lambda pages, _: (1, ceil_div(pages.size, pages.page_size)))
def touch(pages: Pages, _: Batch, __: int, page: int, scratch: Pointer) -> None:
    pages.zeros[page * pages.page_size] = 0


class Lookup(NamedTuple):
    format: FloatFormat | BlockFormat
    ids: Rows
    output: Rows
    table: Rows  # These rows are not packed.
    table_rows: int
    width: int


@kernel(lambda _, batch: (1, batch.rows))
def look_up(layer: Lookup, _: Batch, __: int, row: int, scratch: Pointer) -> None:
    format, wanted = layer.format, layer.ids[row][0]
    source = layer.table[int(wanted) if 0 <= wanted < layer.table_rows else 0]
    for index in range(ceil_div(layer.width, format.depth)):
        first = index * format.depth
        format.read(source, index, layer.width - first, layer.output[row] + first)


class Preparation(NamedTuple):
    format: Format
    inputs: Rows
    in_features: int
    prepared: Pointer  # This takes the inputs in the format's own form, by group and then by row.


@jit
def row_parts(layer: Any) -> int:
    return ceil_div(layer.in_features, _FEATURES_PER_TASK)


@jit
def prepare_row(layer: Any, source: Pointer, row: int, rows: int, part: int) -> None:
    """`layer` has the fields of a `Preparation`."""
    format, start = layer.format, part * _FEATURES_PER_TASK
    end = ceil_div(layer.in_features, format.depth) * format.depth
    for first in range(start, min(start + _FEATURES_PER_TASK, end), format.group):
        values = tl.load(source + first, format.group, max(layer.in_features - first, 0))
        target = layer.prepared + (first // format.group * rows + row) * format.input_words
        format.prepare(values, target)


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
    in_features: int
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
    """The rows that one part of a tile is multiplied by."""

    size: int
    inputs: Pointer
    totals: Pointer
    # Each row fetches its share of a later part, so that memory and arithmetic overlap.
    ahead: Pointer
    share: int


@jit
def multiply_panel(
    product: Any, tiles: Pointer, bias: Pointer, panel: int, own: RowRange, totals: Pointer
) -> None:
    """Leave one panel's outputs in `totals`. `product` has the first fields of a `Product`."""
    format, wide = product.format, tl.cast(totals + ROWS_PER_TASK * PANEL, "int8")
    for row in range(own.size):
        tl.store(totals + row * PANEL, tl.load(bias + panel * PANEL, PANEL))
    count, parts = ceil_div(product.in_features, format.depth), format.depth // format.group
    distance = max(_PREFETCH_BYTES * min(own.size, 2), format.tile_bytes)
    part_bytes = format.tile_bytes // parts
    share, inputs = (
        ceil_div(part_bytes, own.size),
        product.prepared + own.first * format.input_words,
    )
    for index in range(count):
        tile = tiles + (panel * count + index) * format.tile_bytes
        for part in range(parts):
            rows = _Rows(own.size, inputs, totals, tile + (distance + part * part_bytes), share)
            if own.size > format.max_narrow_rows:
                format.widen(tile, part, wide)
                _multiply_part(format.wide, wide, 0, rows)
            else:
                _multiply_part(format, tile, part, rows)
            inputs += own.total * format.input_words


@jit
def _multiply_part(format: Format, tile: Pointer, part: int, rows: _Rows) -> None:
    row = _multiply_rows(format, tile, part, rows, format.height, 0)
    if format.height > 4:
        row = _multiply_rows(format, tile, part, rows, 4, row)
    row = _multiply_rows(format, tile, part, rows, 3, row)
    row = _multiply_rows(format, tile, part, rows, 2, row)
    _multiply_rows(format, tile, part, rows, 1, row)


@jit
def _multiply_rows(
    format: Format, tile: Pointer, part: int, rows: _Rows, height: int, row: int
) -> int:
    """Multiply the part by `height` rows at a time, and return the first row that is left."""
    stride = ceil_div(rows.share * height, format.steps)
    while rows.size - row >= height:
        inputs, line = rows.inputs + row * format.input_words, rows.ahead + row * rows.share
        sums = format.start(inputs, height)
        for step in range(format.steps):
            tl.prefetch(line + step * stride, format.step_bytes, stride)
            sums = format.add(sums, tile, part, step, inputs)
        format.finish(sums, tile, part, inputs, rows.totals + row * PANEL)
        row += height
    return row
