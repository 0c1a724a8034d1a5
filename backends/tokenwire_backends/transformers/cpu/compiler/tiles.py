"""Tiles and pointers, the values that kernels compute with. Each operation emits LLVM IR.

A tile's shape is fixed at compile time, and LLVM spreads it over the CPU's own registers. A number
is a tile of one element, and tiles broadcast as arrays do.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir

# Where operands differ in type, the later one wins. Numba's integers have 64 bits, and must not
# widen a tile of 32.
TYPES = {"bool": ir.IntType(1)} | {f"int{bits}": ir.IntType(bits) for bits in (8, 16, 64, 32)}
TYPES |= {"bfloat16": ir.IntType(16), "float16": ir.HalfType()}
TYPES |= {"float32": ir.FloatType(), "float64": ir.DoubleType()}
ADDRESS, INT32, INT64 = TYPES["int8"].as_pointer(), TYPES["int32"], TYPES["int64"]
_MAX_FLOAT16, _LINE_BYTES = 65504.0, 64

Operand: TypeAlias = "Tile | float"
builder: ContextVar[Any] = ContextVar("builder")


@dataclass(frozen=True)
class Value:
    """Something that exists only at run time, as a list of LLVM values."""

    parts: Sequence[Any]
    dtype: Any


def _arithmetic(on_floats: str, on_ints: str, *, swapped: bool = False) -> Callable[..., "Tile"]:
    def method(*operands: Operand) -> "Tile":
        left, right = broadcast(*operands[:: -1 if swapped else 1])
        emit = getattr(builder.get(), on_floats if "float" in left.dtype else on_ints)
        return Tile(list(map(emit, left.parts, right.parts)), left.dtype)

    return method


def _comparison(symbol: str) -> Callable[..., Any]:
    def method(*operands: Operand) -> "Tile":
        left, right = broadcast(*operands)
        emit = builder.get().fcmp_ordered if "float" in left.dtype else builder.get().icmp_signed
        return Tile(list(map(partial(emit, symbol), left.parts, right.parts)), "bool")

    return method


class Tile(Value):
    """A small matrix, with an LLVM vector for each row."""

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swapped=True)
    __truediv__ = _arithmetic("fdiv", "sdiv")
    __rtruediv__ = _arithmetic("fdiv", "sdiv", swapped=True)
    __and__, __lshift__, __rshift__ = (_arithmetic("", name) for name in ("and_", "shl", "ashr"))
    __or__, __xor__ = (_arithmetic("", name) for name in ("or_", "xor"))
    __lt__, __le__, __gt__, __ge__, __eq__ = map(_comparison, ("<", "<=", ">", ">=", "=="))

    @property
    def width(self) -> int:
        return int(self.parts[0].type.count)

    def __abs__(self) -> "Tile":
        return intrinsic("fabs", self)


class Pointer(Value):
    """An address of elements of `dtype`."""

    def __add__(self, elements: Operand) -> "Pointer":
        first = builder.get().bitcast(self.parts[0], TYPES[self.dtype].as_pointer())
        moved = builder.get().gep(first, [scalar(elements)])
        return Pointer([builder.get().bitcast(moved, ADDRESS)], self.dtype)

    def __getitem__(self, index: Operand) -> Any:
        return load(self + index, 1)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        store(self + index, value)


class Rows(Value):
    """A matrix: an address, and the stride of its rows. A constant has a stride of 0."""

    def __getitem__(self, row: Operand) -> Pointer:
        return Pointer(self.parts[:1], self.dtype) + Tile(self.parts[1:], "int64") * row


def constant(lanes: Sequence[float], dtype: str) -> Tile:
    return Tile([ir.VectorType(TYPES[dtype], len(lanes))(list(lanes))], dtype)


def full(height: int, width: int, value: Operand) -> Tile:
    tile = value if isinstance(value, Tile) else constant([value], "float32")
    rows = tile.parts if tile.width == width else shuffle(tile, [0] * width).parts
    return Tile(list(rows) * (height // len(rows)), tile.dtype)


def arange(width: int) -> Tile:
    return constant(range(width), "int32")


def number(value: Any, dtype: str = "int64") -> Tile:
    """Return an LLVM scalar as a tile."""
    empty = ir.VectorType(value.type, 1)(None)
    return Tile([builder.get().insert_element(empty, value, INT32(0))], dtype)


def scalar(value: Operand) -> Any:
    """Return a number as an LLVM scalar."""
    if not isinstance(value, Tile):
        return INT64(value)
    return builder.get().extract_element(value.parts[0], INT32(0))


def broadcast(*operands: Operand) -> list[Tile]:
    """Give the operands one shape and one type."""
    dtype = max((each.dtype for each in operands if isinstance(each, Tile)), key=list(TYPES).index)
    tiles = [convert(o, dtype) if isinstance(o, Tile) else constant([o], dtype) for o in operands]
    height, width = max(len(each.parts) for each in tiles), max(each.width for each in tiles)
    return [full(height, width, each) for each in tiles]


def convert(tile: Tile, dtype: str) -> Tile:
    if tile.dtype == dtype:
        return tile
    if tile.dtype == "bfloat16":
        return convert(bits_as(_cast("zext", tile, "int32") << 16, "float32"), dtype)
    if dtype == "bfloat16":  # This truncates, so it is for values that the type holds exactly.
        return _cast("trunc", bits_as(tile, "int32") >> 16, dtype)
    if dtype == "float16":  # An infinity in the KV cache would turn every later token into NaN.
        tile = clamp(tile, -_MAX_FLOAT16, _MAX_FLOAT16)
    wider = bytes_of(dtype) > bytes_of(tile.dtype)
    casts = [("sext" if wider else "trunc", "sitofp"), ("fptosi", "fpext" if wider else "fptrunc")]
    return _cast(casts["float" in tile.dtype]["float" in dtype], tile, dtype)


def bits_as(tile: Tile, dtype: str) -> Tile:
    return _cast("bitcast", tile, dtype, tile.width * bytes_of(tile.dtype) // bytes_of(dtype))


def bytes_of(dtype: str) -> int:
    return int("".join(filter(str.isdigit, dtype))) // 8


def _cast(name: str, tile: Tile, dtype: str, width: int = 0) -> Tile:
    kind = ir.VectorType(TYPES[dtype], width or tile.width)
    return Tile([getattr(builder.get(), name)(row, kind) for row in tile.parts], dtype)


def where(condition: Tile, chosen: Operand, other: Operand) -> Tile:
    chosen, other = broadcast(chosen if isinstance(chosen, Tile) else full(1, 1, chosen), other)
    shape = max(len(condition.parts), len(chosen.parts)), max(condition.width, chosen.width)
    rows = (full(*shape, each).parts for each in (condition, chosen, other))
    return Tile(list(map(builder.get().select, *rows)), chosen.dtype)


def maximum(tile: Tile, least: Operand) -> Tile:
    """Return the larger of the two. A NaN in `tile` stays."""
    return where(tile < least, *broadcast(least, tile))


def minimum(tile: Tile, most: Operand) -> Tile:
    return where(tile > most, *broadcast(most, tile))


def clamp(tile: Tile, least: Operand, most: Operand) -> Tile:
    return minimum(maximum(tile, least), most)


def call(name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic, or a function of the C library."""
    module, kind = builder.get().module, ir.FunctionType(result, [each.type for each in arguments])
    function = module.globals.get(name) or ir.Function(module, kind, name)
    return builder.get().call(function, arguments)


def intrinsic(name: str, *operands: Operand) -> Tile:
    """Apply one of LLVM's functions of floats."""
    first, *others = broadcast(*operands)
    name = f"llvm.{name}.v{first.width}f{8 * bytes_of(first.dtype)}"
    rows = zip(first.parts, *(each.parts for each in others), strict=True)
    return Tile([call(name, row[0].type, *row) for row in rows], first.dtype)


def shuffle(tile: Tile, lanes: Sequence[int], second: Tile | None = None) -> Tile:
    """Pick lanes of each row. Those of `second` are numbered after those of `tile`."""
    shuffled = partial(builder.get().shuffle_vector, mask=constant(lanes, "int32").parts[0])
    return Tile(list(map(shuffled, tile.parts, (second or tile).parts)), tile.dtype)


def split(tile: Tile, width: int) -> list[Tile]:
    return [shuffle(tile, range(first, first + width)) for first in range(0, tile.width, width)]


def join(tiles: Sequence[Tile]) -> Tile:
    """Lay tiles of one width side by side. Their number must be a power of two."""
    if len(tiles) == 1:
        return tiles[0]
    left, right = join(tiles[: len(tiles) // 2]), join(tiles[len(tiles) // 2 :])
    return shuffle(left, range(2 * left.width), right)


def reduce(tile: Tile, combine: Callable[[Tile, Tile], Tile]) -> Any:
    """Combine the lanes of each row, half with half. The width must be a power of two."""
    while tile.width > 1:
        tile = combine(*split(tile, tile.width // 2))
    return tile


def add(left: Tile, right: Tile) -> Tile:
    return left + right


def cast(pointer: Pointer, dtype: str) -> Pointer:
    return Pointer(pointer.parts, dtype)


def local(dtype: str, count: int) -> Pointer:
    """Allocate elements on the stack."""
    with builder.get().goto_entry_block():
        memory = builder.get().alloca(TYPES[dtype], count)
    return Pointer([builder.get().bitcast(memory, ADDRESS)], dtype)


def typed(pointer: Pointer, kind: Any) -> Any:
    return builder.get().bitcast(pointer.parts[0], kind.as_pointer())


def load(pointer: Pointer, width: int, count: "Operand | None" = None) -> Tile:
    """Read one row, and widen 16-bit floats. Lanes from `count` on are zeros, and are not read."""
    if count is not None:
        whole, tail = local("float32", width), local(pointer.dtype, width)
        with _if_whole(count, width) as (fits, is_cut):
            with fits:
                store(whole, load(pointer, width))
            with is_cut:
                store(tail, full(1, width, 0.0))
                copy(tail, pointer, count)
                store(whole, load(tail, width))
        return load(whole, width)
    vector = typed(pointer, ir.VectorType(TYPES[pointer.dtype], width))
    tile = Tile([builder.get().load(vector, align=1)], pointer.dtype)
    return convert(tile, "float32") if "float" in tile.dtype else tile


def store(pointer: Pointer, value: Operand, count: "Operand | None" = None) -> None:
    """Write one row, or only its first `count` lanes, as the pointer's type."""
    tile = convert(value if isinstance(value, Tile) else full(1, 1, value), pointer.dtype)
    [row] = tile.parts
    if count is None:
        builder.get().store(row, typed(pointer, row.type), align=1)
        return
    tail = local(pointer.dtype, tile.width)
    with _if_whole(count, tile.width) as (fits, is_cut):
        with fits:
            store(pointer, tile)
        with is_cut:
            store(tail, tile)
            copy(pointer, tail, count)


def _if_whole(count: Operand, width: int) -> Any:
    return builder.get().if_else(scalar(full(1, 1, count) >= width), likely=True)


def copy(target: Pointer, source: Pointer, count: Operand) -> None:
    size = scalar(count * bytes_of(source.dtype))
    call("memmove", ADDRESS, *target.parts, *source.parts, size)


def load_rows(pointer: Pointer, height: int, width: int, stride: Operand) -> Tile:
    rows = [load(pointer + stride * row, width) for row in range(height)]
    return Tile([row.parts[0] for row in rows], rows[0].dtype)


def store_rows(pointer: Pointer, tile: Tile, stride: Operand) -> None:
    for index, row in enumerate(tile.parts):
        store(pointer + stride * index, Tile([row], tile.dtype))


def offsets(indices: Pointer, count: int, stride: Operand) -> Tile:
    """Read indices, and scale them in 64 bits."""
    return convert(load(indices, count), "int64") * stride


def gather(pointer: Pointer, starts: Tile, width: int) -> Tile:
    """Read `width` elements from each start, and lay them side by side."""
    return join([load(pointer + start, width) for start in split(starts, 1)])


def scatter(pointer: Pointer, tile: Tile, stride: Operand) -> None:
    for index, lane in enumerate(split(convert(tile, pointer.dtype), 1)):
        store(pointer + stride * index, lane)


def prefetch(
    pointer: Pointer, width: int = 1, span: "Operand | None" = None, level: int = 2
) -> None:
    """Start to read `width` elements into a cache, or as many lines spread over `span`."""
    lines = -(-width * bytes_of(pointer.dtype) // _LINE_BYTES)
    step = width // lines if span is None else span / lines
    for line in (pointer + step * index for index in range(lines)):
        call("llvm.prefetch.p0", ir.VoidType(), *line.parts, INT32(0), INT32(4 - level), INT32(1))


def prefetch_each(pointer: Pointer, starts: Tile, width: int) -> None:
    """Start to read `width` elements from each start into the first cache."""
    for start in split(starts, 1):
        prefetch(pointer + start, width, level=1)


@contextmanager
def loop(start: Operand, stop: Operand, step: int = 1) -> Iterator[Tile]:
    """Emit a loop around the block, for code that is generated without Numba."""
    emit = builder.get()
    before, test, body, after = emit.block, *(emit.append_basic_block() for _ in range(3))
    first, end = scalar(start), scalar(stop)
    emit.branch(test)
    emit.position_at_end(test)
    (index := emit.phi(INT64)).add_incoming(first, before)
    emit.cbranch(emit.icmp_signed("<", index, end), body, after)
    emit.position_at_end(body)
    yield number(index)
    index.add_incoming(emit.add(index, INT64(step)), emit.block)
    emit.branch(test)
    emit.position_at_end(after)


def fold(stop: Operand, step: int, initial: Tile, update: Callable[[Tile, Tile], Tile]) -> Tile:
    """Emit a loop from 0 that carries a tile, which becomes `update(index, tile)` in each round."""
    emit = builder.get()
    with emit.goto_entry_block():
        slots = [emit.alloca(row.type) for row in initial.parts]

    def read() -> Tile:
        return Tile(list(map(emit.load, slots)), initial.dtype)

    def write(tile: Tile) -> None:
        for row, slot in zip(tile.parts, slots, strict=True):
            emit.store(row, slot)

    write(initial)
    with loop(0, stop, step) as index:
        write(update(index, read()))
    return read()
