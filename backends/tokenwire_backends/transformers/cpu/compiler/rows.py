"""Generate one function for a run of operators that work on each token by itself.

Every value is a float32 here, be it a position, an expert's number or a truth value.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.lib.stride_tricks import as_strided

from tokenwire_backends.transformers.cpu.compiler import functions, tiles
from tokenwire_backends.transformers.cpu.compiler.arguments import Layout, Table
from tokenwire_backends.transformers.cpu.compiler.machine_code import assemble
from tokenwire_backends.transformers.cpu.compiler.tiles import Pointer, Rows, Tile, intrinsic, where
from tokenwire_backends.transformers.cpu.kernels.launch import SCRATCH_FLOATS
from tokenwire_backends.transformers.cpu.kernels.team import ENTRY_TYPE

_WIDTH = 16  # This fixes the order of sums, so it is the same on every CPU.
# A smaller part of a row would take less time than handing it to another thread.
_MIN_PART_ELEMENTS, _MAX_PARTS = 4096, 32


def _truth(test: Callable[..., Any]) -> Callable[..., Tile]:
    return lambda *operands: where(test(*operands), 1.0, 0.0)


def _clamp(x: Tile, least: Any, most: Any) -> Tile:
    x = x if least is None else tiles.maximum(x, least)
    return x if most is None else tiles.minimum(x, most)


# The arguments of each are those of the ATen operator, in the order of its schema.
POINTWISE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_to_copy", "clone", "embedding"), lambda x, *_: x),
    "add": lambda x, y, alpha: x + alpha * y,
    "sub": lambda x, y, alpha: x - alpha * y,
    "rsub": lambda x, y, alpha: y - alpha * x,
    **dict.fromkeys(("mul", "logical_and", "bitwise_and"), lambda x, y: x * y),
    **dict.fromkeys(("maximum", "logical_or", "bitwise_or"), tiles.maximum),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: 1.0 - x),
    "div": lambda x, y: x / y,
    "neg": lambda x: x * -1.0,
    "abs": abs,
    "reciprocal": lambda x: 1.0 / x,
    **{name: lambda x, name=name: intrinsic(name, x) for name in ("sqrt", "floor", "trunc")},
    "rsqrt": lambda x: 1.0 / intrinsic("sqrt", x),
    **{name: getattr(functions, name) for name in ("exp", "log", "sin", "sigmoid", "tanh", "gelu")},
    "log1p": lambda x: functions.log(x, 1.0),
    "cos": lambda x: functions.sin(x, 0.25),
    "silu": lambda x: x * functions.sigmoid(x),
    "relu": lambda x: tiles.maximum(x, 0.0),
    "clamp": _clamp,
    **{name: _truth(getattr(Tile, f"__{name}__")) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda x, y: where(x == y, 0.0, 1.0),
    "where": lambda condition, x, y: where(condition > 0.0, x, y),
}
# Each reduces the last dimension, and has a value that changes nothing.
REDUCTIONS = {"sum": (tiles.add, 0.0), "amax": (tiles.maximum, -math.inf)}
OPERATORS = {*POINTWISE, *REDUCTIONS}


class View(NamedTuple):
    """A tensor within a buffer, so that a reshape or a slice needs no operation."""

    buffer: Any  # In a `RowFunction`, this is a number.
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class RowOp(NamedTuple):
    """An ATen operator, with a `View` for each tensor among its arguments."""

    name: str
    arguments: tuple[Any, ...]
    output: View

    @property
    def inputs(self) -> list[View]:
        return [each for each in self.arguments if isinstance(each, View)]

    @property
    def outputs(self) -> list[View]:
        return [self.output]


class RowFunction(NamedTuple):
    """Operators on numbered buffers, so that all layers of a model have the same function."""

    ops: tuple[RowOp, ...]
    sizes: tuple[int, ...]
    # The first buffers are the stage's arguments, of these types. The others are a task's own.
    operands: tuple[str, ...]


def compile_rows(functions: Sequence[RowFunction]) -> bytes:
    """Return an object file in which each function's entry is named `rows_` and its index."""
    module, names = ir.Module(), [f"rows_{index}" for index in range(len(functions))]
    for name, function in zip(names, functions, strict=True):
        entry = ir.Function(module, ENTRY_TYPE, name)
        tiles.builder.set(ir.IRBuilder(entry.append_basic_block()))
        _emit(function, *entry.args)
    return assemble(str(module), dict(zip(names, names, strict=True)))


def _emit(
    function: RowFunction, words: Any, batch: Any, first: Any, stop: Any, scratch: Any
) -> None:
    layout = Layout(lambda *fields: fields, tuple((Rows, dtype) for dtype in function.operands))
    operands: Sequence[Rows] = Table([words], layout)[0]
    sizes = [size + -size % _WIDTH for size in function.sizes[len(operands) :]]
    if sum(sizes) > SCRATCH_FLOATS:
        raise NotImplementedError("a token's intermediate values are too large")
    own = [Pointer([scratch], "float32") + sum(sizes[:index]) for index in range(len(sizes))]
    work = sum(math.prod(op.output.shape) for op in function.ops)
    candidates = range(min(work // _MIN_PART_ELEMENTS, _MAX_PARTS), 1, -1)
    splits = ((count, found) for count in candidates if (found := _split(function, count)))
    parts, axes = next(splits, (1, [None] * len(function.ops)))
    with tiles.loop(tiles.number(first), tiles.number(stop)) as task:
        row = task / parts
        buffers = [*(each[row] for each in operands), *own]
        for op, axis in zip(function.ops, axes, strict=True):
            _emit_op(op, buffers, axis, parts, task - row * parts)
    tiles.builder.get().ret(tiles.scalar(Pointer([batch], "int64")[0] * parts))


def _aligned(op: RowOp) -> tuple[tuple[int, ...], list[View]]:
    """Return the shape that an operator runs over, and its inputs and output spread over that."""
    views, shape = [*op.inputs, op.output], op.output.shape
    if op.name in REDUCTIONS:
        shape = views[0].shape
    elif op.name == "embedding":
        table, indices, _ = views
        views[:2] = (
            table._replace(shape=table.shape[1:], strides=table.strides[1:]),
            indices._replace(shape=(*indices.shape, 1), strides=(*indices.strides, 0)),
        )

    def spread(view: View) -> View:
        steps = [step * (size > 1) for size, step in zip(view.shape, view.strides, strict=True)]
        return view._replace(shape=shape, strides=(*[0] * (len(shape) - len(steps)), *steps))

    shape = shape or (1,)
    return shape, list(map(spread, views))


def _split(function: RowFunction, parts: int) -> list[int | None] | None:
    """Return the axis along which to cut each operator, or `None` if parts would need each other.

    An operator with no axis is done by every part, for itself.
    """
    if any(op.name == "embedding" for op in function.ops):
        return None  # The table is too large to keep an owner for each element.
    owners = [np.full(size, -1, np.int8) for size in function.sizes]
    axes: list[int | None] = []
    read_by_any: set[int] = set()  # A part may read these anywhere, so none may write them.
    for op in function.ops:
        shape, views = _aligned(op)
        is_shared = op.output.buffer < len(function.operands)
        touched = [as_strided(owners[v.buffer][v.offset :], shape, v.strides) for v in views]
        read_by_any |= {
            v.buffer for v, own in zip(views[:-1], touched, strict=False) if own.min() < 0
        }
        if is_shared and op.output.buffer in read_by_any:
            return None
        axis = int(np.argmax(views[-1].strides)) if any(views[-1].strides) else None
        if axis is None or shape[axis] % parts:
            if is_shared or any((each >= 0).any() for each in touched):
                return None
            axes.append(None)
            continue
        part = np.indices(shape, sparse=True)[axis] // (shape[axis] // parts)
        if any(((each >= 0) & (each != part)).any() for each in touched):
            return None
        touched[-1][...] = part
        axes.append(axis)
    return axes


def _emit_op(op: RowOp, buffers: list[Pointer], cut: int | None, parts: int, part: Tile) -> None:
    """Emit the loops around an operator's innermost axis."""
    whole, views = _aligned(op)
    shape = [size // parts if axis == cut else size for axis, size in enumerate(whole)]
    # Vectors run along a table's row, the reduced axis, or the one where the output is densest.
    *outer, inner = sorted(range(len(shape)), key=lambda n: (shape[n] > 1, -views[-1].strides[n]))
    if op.name in (*REDUCTIONS, "embedding"):
        *outer, inner = range(len(shape))
    with ExitStack() as loops:
        indices = [(n, loops.enter_context(tiles.loop(0, shape[n]))) for n in outer if shape[n] > 1]
        indices += [] if cut is None else [(cut, part * shape[cut])]
        lines = []
        for buffer, offset, _, strides in views:
            start = buffers[buffer] + sum((index * strides[n] for n, index in indices), offset)
            lines.append(_Line(start, strides[inner]))
        (_emit_reduction if op.name in REDUCTIONS else _emit_pointwise)(op, lines, shape[inner])


class _Line(NamedTuple):
    """A view's elements along the innermost axis."""

    start: Pointer
    step: int

    def read(self, first: Any, width: int) -> Tile:
        pointer = self.start + first * self.step
        if self.step <= 1:
            return tiles.full(1, width, tiles.load(pointer, width if self.step else 1))
        places = tiles.constant([min(n, width - 1) * self.step for n in range(_WIDTH)], "int64")
        return tiles.shuffle(tiles.gather(pointer, places, 1), range(width))

    def write(self, first: Any, values: Tile) -> None:
        if self.step <= 1:
            tiles.store(self.start + first, values)
        else:
            tiles.scatter(self.start + first * self.step, values, self.step)


def _emit_pointwise(op: RowOp, lines: list[_Line], count: int) -> None:
    if op.name == "embedding":  # This is a copy of the row that the index names.
        table = op.inputs[0]
        row = tiles.convert(tiles.clamp(lines[1].start[0], 0, table.shape[0] - 1), "int64")
        lines[0] = lines[0]._replace(start=lines[0].start + row * table.strides[0])
    for first, width in _vectors(count):
        values = (line.read(first, width) for line in lines)
        arguments = [next(values) if isinstance(each, View) else each for each in op.arguments]
        lines[-1].write(first, tiles.full(1, width, POINTWISE[op.name](*arguments)))


def _emit_reduction(op: RowOp, lines: list[_Line], count: int) -> None:
    (combine, neutral), totals = REDUCTIONS[op.name], tiles.local("float32", _WIDTH)
    tiles.store(totals, tiles.full(1, _WIDTH, neutral))
    for first, width in _vectors(count):
        lanes = [min(lane, width) for lane in range(_WIDTH)]
        padded = tiles.shuffle(lines[0].read(first, width), lanes, tiles.full(1, width, neutral))
        tiles.store(totals, combine(tiles.load(totals, _WIDTH), padded))
    lines[1].write(0, tiles.reduce(tiles.load(totals, _WIDTH), combine))


def _vectors(count: int) -> Iterator[tuple[Any, int]]:
    """Yield the first index and the width for a loop over whole vectors, and then for the rest."""
    if count >= _WIDTH:
        with tiles.loop(0, count // _WIDTH) as index:
            yield index * _WIDTH, _WIDTH
    if rest := count % _WIDTH:
        yield count - rest, rest
