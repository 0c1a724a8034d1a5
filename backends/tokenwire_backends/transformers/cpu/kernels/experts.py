"""A projection of each expert. Inputs are sorted by expert, so each is read once for a batch.

A pick is one of the experts that a token takes. Pick `n` belongs to the row `n // picks`.
"""

from typing import NamedTuple

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.isa import PANEL
from tokenwire_backends.transformers.cpu.compiler.tiles import Pointer, Rows
from tokenwire_backends.transformers.cpu.kernels import linear
from tokenwire_backends.transformers.cpu.kernels.formats import Format
from tokenwire_backends.transformers.cpu.kernels.launch import Batch, ceil_div, jit, kernel


class Experts(NamedTuple):
    format: Format
    inputs: Rows  # A row is [pick][in feature], or has one input for all if `input_stride` is 0.
    choices: Rows  # A row names each pick's expert.
    output: Rows  # A row is [pick][out feature].
    tiles: Rows  # Each expert has a row of these, and of `bias`.
    bias: Rows
    experts: int
    picks: int
    input_stride: int
    in_features: int
    out_features: int
    prepared: Pointer
    order: Pointer  # This takes the picks, sorted by expert.
    # This takes the number of runs, and then each run's expert, start in `order` and size.
    runs: Pointer


@jit
def _expert_of(layer: Experts, pick: int) -> int:
    choice = layer.choices[pick // layer.picks][pick % layer.picks]
    # A router that has seen a NaN may name any expert, and the token is lost in any case.
    return int(choice) if 0 <= choice < layer.experts else 0


@kernel(lambda _, __: (1, 1))
def route(layer: Experts, batch: Batch, _: int, __: int, scratch: Pointer) -> None:
    """Sort the picks by counting, and cut them into runs of one expert."""
    places = tl.cast(scratch, "int64")
    for expert in range(layer.experts):
        places[expert] = 0
    for pick in range(batch.rows * layer.picks):
        places[_expert_of(layer, pick)] += 1
    count = end = 0
    for expert in range(layer.experts):
        start, end = end, end + places[expert]
        places[expert] = start
        for first in range(start, end, linear.ROWS_PER_TASK):
            run = layer.runs + 3 * count
            run[1], run[2], run[3] = expert, first, min(end - first, linear.ROWS_PER_TASK)
            count += 1
    layer.runs[0] = count
    for pick in range(batch.rows * layer.picks):
        expert = _expert_of(layer, pick)
        layer.order[places[expert]] = pick
        places[expert] += 1


@kernel(lambda layer, batch: (linear.row_parts(layer), batch.rows * layer.picks))
def prepare(layer: Experts, batch: Batch, part: int, place: int, _: Pointer) -> None:
    row, pick = divmod(layer.order[place], layer.picks)
    source = layer.inputs[row] + pick * layer.input_stride
    linear.prepare_row(layer, source, place, batch.rows * layer.picks, part)


@kernel(lambda layer, _: (ceil_div(layer.out_features, PANEL), layer.runs[0]))
def multiply(layer: Experts, batch: Batch, panel: int, index: int, totals: Pointer) -> None:
    run = layer.runs + 3 * index
    expert, rows = run[1], linear.RowRange(run[2], run[3], batch.rows * layer.picks)
    linear.multiply_panel(layer, layer.tiles[expert], layer.bias[expert], panel, rows, totals)
    for place in range(rows.size):
        row, pick = divmod(layer.order[rows.first + place], layer.picks)
        target = layer.output[row] + (pick * layer.out_features + panel * PANEL)
        tl.store(target, tl.load(totals + place * PANEL, PANEL), layer.out_features - panel * PANEL)
