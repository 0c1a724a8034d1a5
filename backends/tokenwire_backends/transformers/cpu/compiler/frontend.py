"""A process that compiles kernels with Numba, and teaches it the tiles of `tiles.py`.

The server itself only loads the machine code, and so is spared Numba's memory and its settings.
"""

import operator
import os
import pickle
import pkgutil
import sys
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from llvmlite import ir

from tokenwire_backends.transformers.cpu.compiler import tiles
from tokenwire_backends.transformers.cpu.compiler.arguments import Layout, Table
from tokenwire_backends.transformers.cpu.compiler.machine_code import CPU, FEATURES, assemble
from tokenwire_backends.transformers.cpu.compiler.tiles import Pointer, Tile, Value
from tokenwire_backends.transformers.cpu.kernels.launch import JITTED, Kernel

# Numba would optimize each function anew in each of its callers. `assemble` does so once.
os.environ |= {"NUMBA_OPT": "0", "NUMBA_CPU_NAME": CPU, "NUMBA_CPU_FEATURES": FEATURES}
os.environ |= {"NUMBA_DISABLE_JIT": "0", "NUMBA_BOUNDSCHECK": "0"}

from numba import cfunc, extending, types
from numba.core import cgutils, errors
from numba.core.typing import templates

_OPTIONS: Any = {"error_model": "numpy", "_nrt": False}
_OPERATORS = "add sub mul truediv and_ lshift rshift lt le gt ge getitem setitem"


class _Runtime(types.Type):
    """The type of a `Value`."""

    def __init__(self, value: Value) -> None:
        self.kind, self.element = type(value), value.dtype
        self.struct = ir.LiteralStructType([part.type for part in value.parts])
        super().__init__(f"{self.kind.__name__}({self.element}, {self.struct})")


class _Constant(types.Callable, types.Opaque):
    """The type of one Python object. Calling it runs it at compile time, on tiles."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(repr(value))

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        extending.lower_builtin(self, *arguments)(partial(_lower, self.value))
        return _signature(self.value, arguments)

    def get_call_signatures(self) -> Any:
        return (), False

    def get_impl_key(self, _: Any) -> Any:
        return self


extending.register_model(_Constant)(extending.models.OpaqueModel)


@extending.register_model(_Runtime)
class _RuntimeModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Runtime) -> None:
        super().__init__(manager, kind, kind.struct)


def _type_of(value: Any) -> Any:
    if isinstance(value, Tile) and (len(value.parts), value.width) == (1, 1):
        return types.float32 if "float" in value.dtype else types.int64
    if isinstance(value, Value):
        return _Runtime(value)
    if isinstance(value, tuple) and any(isinstance(each, Value) for each in value):
        return types.BaseTuple.from_types(list(map(_type_of, value)), type(value))
    if value is None:
        return types.none
    return types.literal(value) if isinstance(value, int | str) else _Constant(value)


def _from_numba(kind: Any, value: Any) -> Any:
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, _Constant):
        return kind.value
    if isinstance(kind, _Runtime):
        parts = cgutils.unpack_tuple(tiles.builder.get(), value, len(kind.struct))
        return kind.kind(parts, kind.element)
    if kind == types.voidptr:
        return Pointer([value], "float32")
    tile = tiles.number(value, kind.name)
    return tiles.convert(tile, "float32") if kind == types.float64 else tile


def _to_numba(context: Any, kind: Any, value: Any) -> Any:
    emit = tiles.builder.get()
    if isinstance(kind, _Runtime):
        return cgutils.pack_struct(emit, value.parts)
    if isinstance(value, Tile):
        return tiles.scalar(tiles.convert(value, kind.name))
    if isinstance(kind, types.BaseTuple):
        items = map(partial(_to_numba, context), kind, value)
        return context.make_tuple(emit, kind, list(items))
    return context.get_constant_generic(emit, kind, value)


def _signature(function: Any, arguments: Any) -> Any:
    """Find the type of a result by running the function into a module that is thrown away."""
    draft = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "draft")
    tiles.builder.set(ir.IRBuilder(draft.append_basic_block()))
    stand_ins = [_stand_in(kind) for kind in arguments]
    try:
        return _type_of(function(*map(_from_numba, arguments, stand_ins)))(*arguments)
    except Exception as error:  # Numba then names the kernel's line.
        raise errors.TypingError(repr(error)) from error


def _stand_in(kind: Any) -> Any:
    if isinstance(kind, _Runtime):
        return kind.struct(None)
    return tiles.TYPES.get(kind.name, tiles.ADDRESS)(None)


def _lower(function: Any, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    tiles.builder.set(builder)
    result = function(*map(_from_numba, signature.args, values))
    return _to_numba(context, signature.return_type, result)


def _teach_operator(symbol: Any, function: Any) -> None:
    class Template(templates.AbstractTemplate):
        prefer_literal = True

        def generic(self, arguments: Any, _: Any) -> Any:
            if any(isinstance(each, _Runtime) for each in arguments):
                extending.lower_builtin(symbol, *arguments)(partial(_lower, function))
                return _signature(function, arguments)
            return None

    templates.infer_global(symbol)(Template)


@templates.infer_getattr
class _Attributes(templates.AttributeTemplate):
    key = _Constant

    def generic_resolve(self, kind: _Constant, name: str) -> Any:
        return None if name == "__call__" else _type_of(getattr(kind.value, name))


@extending.lower_getattr_generic(_Constant)
def _attribute(context: Any, builder: Any, kind: _Constant, _: Any, name: str) -> Any:
    value = getattr(kind.value, name)
    return context.get_constant_generic(builder, _type_of(value), value)


@extending.typeof_impl.register(FunctionType)
def _function_type(function: FunctionType, _: Any) -> Any:
    is_ours = function.__module__.startswith(("tokenwire_backends", __name__))
    return _Constant(function) if is_ours and function not in JITTED else None


def _compile(kernel: Kernel, layout: Layout, batch_layout: Layout) -> bytes:
    function, grid = kernel.function, kernel.grid

    def read(words: Pointer, batch_words: Pointer, scratch: Pointer) -> tuple[Any, Any, Pointer]:
        return Table(words.parts, layout)[0], Table(batch_words.parts, batch_layout)[0], scratch

    def entry(words: Any, batch_words: Any, first: int, stop: int, memory: Any) -> int:
        arguments, batch, scratch = read(words, batch_words, memory)
        inner, outer = grid(arguments, batch)
        for task in range(first, stop):
            function(arguments, batch, task % inner, task // inner, scratch)
        return inner * outer

    address, integer = types.voidptr, types.int64
    compiled = cfunc(integer(address, address, integer, integer, address), **_OPTIONS)(entry)
    return assemble(compiled.inspect_llvm(), {compiled.native_name: "entry"})


def main() -> None:
    """Answer each request on the standard input with its machine code, until the input ends."""
    for name in _OPERATORS.split():
        for symbol in {name, f"i{name.strip('_')}"} & set(dir(operator)):
            _teach_operator(getattr(operator, symbol), getattr(operator, name))
    taught, answers = 0, sys.stdout.buffer
    sys.stdout = sys.stderr  # Nothing that is printed may get among the answers.
    with suppress(EOFError, BrokenPipeError):
        while True:
            name, *layouts = pickle.load(sys.stdin.buffer)
            kernel = pkgutil.resolve_name(name)
            for function in JITTED[taught:]:
                teach = extending.overload(function, _OPTIONS, strict=False, prefer_literal=True)
                teach((lambda own: lambda *_: own)(function))
            taught = len(JITTED)
            pickle.dump(_compile(kernel, *layouts), answers)
            answers.flush()


if __name__ == "__main__":
    main()
