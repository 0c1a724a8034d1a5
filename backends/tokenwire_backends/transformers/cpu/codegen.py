"""Write a run of ATen operators as one C++ function over one token's row."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tokenwire_backends.transformers.cpu.graph import Buffer, RowOp, View

# Each field is an argument in the operator's schema. All values are float32, positions included.
_POINTWISE = {
    "_to_copy": "{self}",
    "clone": "{self}",
    "copy": "{src}",
    "neg": "-{self}",
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "div": "{self} / {other}",
    "reciprocal": "1.f / {self}",
    "pow": "powf({self}, {exponent})",
    "sqrt": "sqrtf({self})",
    "rsqrt": "1.f / sqrtf({self})",
    "cos": "cosf({self})",
    "sin": "sinf({self})",
    "tanh": "hyperbolic_tangent({self})",
    "sigmoid": "logistic({self})",
    "silu": "{self} * logistic({self})",
    "relu": "{self} < 0.f ? 0.f : {self}",
    "gelu": "gelu({self})",
}
# For these operators, the value of one argument selects another formula.
_VARIANTS: Mapping[tuple[str, str, object], str] = {
    ("gelu", "approximate", "tanh"): "gelu_tanh({self})",
    ("pow", "exponent", 2): "{self} * {self}",
    ("pow", "exponent", 3): "{self} * {self} * {self}",
}


def function_body(ops: Sequence[RowOp], operands: Sequence[Buffer]) -> str:
    """Return the C++ for `ops`. Any buffer that is not among `operands` is a local array.

    Names depend only on the order of first use, so all layers of a model give the same text.
    """
    names = {buffer: f"x{index}" for index, buffer in enumerate(operands)}
    lines = [f"float* __restrict x{index} = operands[{index}][row];" for index in range(len(names))]
    for op in ops:
        for view in op.outputs:
            if view.buffer not in names:
                names[view.buffer] = f"x{len(names)}"
                lines.append(f"alignas(64) float {names[view.buffer]}[{view.buffer.size}];")
        lines += _Writer(names).write(op)
    return "\n".join(f"  {line}" for line in lines)


class _Writer:
    def __init__(self, names: Mapping[Buffer, str]) -> None:
        self._names = names

    def write(self, op: RowOp) -> Iterator[str]:
        writers: dict[str, Callable[[RowOp], Iterator[str]]] = {
            "cat": self._concatenation,
            "mean": self._reduction,
            "sum": self._reduction,
            "embedding": self._lookup,
            **dict.fromkeys(_POINTWISE, self._pointwise),
        }
        if op.name not in writers or op.arguments.get("rounding_mode"):
            raise NotImplementedError(f"it uses {op.name}, which has no compiled form")
        return writers[op.name](op)

    def _pointwise(self, op: RowOp) -> Iterator[str]:
        [output], formula = op.outputs, _POINTWISE[op.name]
        for (name, argument, value), variant in _VARIANTS.items():
            if name == op.name and op.arguments[argument] == value:
                formula = variant
        terms = {
            name: self._term(value, len(output.shape))
            for name, value in op.arguments.items()
            if isinstance(value, View | int | float)
        }
        return _loops(output.shape, f"{self._element(output)} = {formula.format_map(terms)};")

    def _concatenation(self, op: RowOp) -> Iterator[str]:
        [output], dimension = op.outputs, op.arguments["dim"]
        offset = output.offset
        for part in op.inputs:
            if math.prod(part.shape):
                target = output._replace(offset=offset, shape=part.shape)
                yield from _loops(part.shape, f"{self._element(target)} = {self._element(part)};")
                offset += part.shape[dimension] * output.strides[dimension]

    def _reduction(self, op: RowOp) -> Iterator[str]:
        [source], [output] = op.inputs, op.outputs
        *outer, count = source.shape
        if op.arguments.get("dim") not in ([-1], [len(outer)]):
            raise NotImplementedError(f"it takes a {op.name} over more than the last dimension")
        divisor = count if op.name == "mean" else 1
        yield from _loops(outer, "{", simd=False)
        yield "float sum = 0;"
        yield '_Pragma("omp simd reduction(+ : sum)")'
        yield f"{_for(len(outer), count)} sum += {self._element(source)};"
        yield f"{self._element(output)} = sum / {divisor}; }}"

    def _lookup(self, op: RowOp) -> Iterator[str]:
        table, indices, [output] = op.arguments["weight"], op.arguments["indices"], op.outputs
        entry = f"int64_t({self._element(indices)}) * {table.strides[0]}"
        column = f"i{len(indices.shape)} * {table.strides[1]}"
        source = f"{self._names[table.buffer]}[{table.offset} + {entry} + {column}]"
        return _loops(output.shape, f"{self._element(output)} = {source};")

    def _term(self, value: Any, rank: int) -> str:
        if isinstance(value, View):
            return self._element(value, first_index=rank - len(value.shape))
        return f"float({float(value)!r})".replace("inf", "INFINITY").replace("nan", "NAN")

    def _element(self, view: View, first_index: int = 0) -> str:
        """Return the C++ for one element. A dimension of size 1 has no index, so it broadcasts."""
        dimensions = enumerate(zip(view.shape, view.strides, strict=True), first_index)
        steps = [f"i{index} * {stride}" for index, (size, stride) in dimensions if size != 1]
        return f"{self._names[view.buffer]}[{' + '.join([str(view.offset), *steps])}]"


def _loops(shape: Sequence[int], statement: str, *, simd: bool = True) -> Iterator[str]:
    loops = [_for(index, size) for index, size in enumerate(shape) if size != 1]
    if loops and simd:
        loops.insert(-1, '_Pragma("omp simd")')
    yield " ".join([*loops, statement])


def _for(index: int, size: int) -> str:
    return f"for (int i{index} = 0; i{index} < {size}; ++i{index})"
