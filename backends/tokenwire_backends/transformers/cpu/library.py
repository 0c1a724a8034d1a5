"""The compiled kernels as Python sees them. Each structure mirrors one in `kernels/`."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, Structure, c_char_p, c_float, c_int, c_int32, c_int64, c_void_p
from typing import Any, NamedTuple, Self

import torch

from tokenwire_backends.transformers.cpu.compiler import KERNELS, Compiler

_PACK = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_int, c_void_p, c_int)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Rows(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        """Point at a float32 `tensor` with contiguous rows, which the caller must keep alive."""
        return cls(tensor.data_ptr(), tensor.stride(0))


class Batch(Structure):
    _fields_ = (
        *_fields(c_int32, "tokens logit_rows span_count"),
        *_fields(POINTER(c_int32), "spans block_tables row_of_token visible_ends"),
    )


class RowFunction(Structure):
    _fields_ = (("function", c_void_p), ("operands", POINTER(Rows)))


class Projection(Structure):
    _fields_ = (*_fields(c_void_p, "tiles bias"), ("output", Rows), ("out_features", c_int32))


class Linear(Structure):
    _fields_ = (
        ("input", Rows),
        ("prepared", c_void_p),
        *_fields(c_int32, "in_features projection_count"),
        ("projections", POINTER(Projection)),
    )


class GroupedLinear(Structure):
    _fields_ = (
        ("linear", Linear),
        ("output", Rows),
        *_fields(c_void_p, "choices ends"),
        ("group_count", c_int32),
    )


class Attention(Structure):
    _fields_ = (
        *_fields(Rows, "queries keys values output"),
        *_fields(c_void_p, "key_pool value_pool"),
        ("sinks", POINTER(c_float)),
        *_fields(c_int32, "heads kv_heads key_size value_size window chunk"),
        *_fields(c_float, "scale soft_cap"),
    )


class Convolution(Structure):
    _fields_ = (
        *_fields(Rows, "input output"),
        *_fields(c_void_p, "states weights bias"),
        *_fields(c_int32, "channels taps"),
    )


class Recurrence(Structure):
    _fields_ = (
        *_fields(Rows, "queries keys values decays rates output"),
        ("states", c_void_p),
        *_fields(c_int32, "heads key_heads key_size value_size"),
    )


class LinearKernels(Structure):
    _fields_ = (
        *_fields(c_int32, "panel group tile_bytes input_bytes"),
        *_fields(_PACK, "pack_float32 pack_bfloat16"),
        *_fields(c_void_p, "prepare multiply multiply_groups"),
    )


class AttentionKernels(Structure):
    _fields_ = tuple(_fields(c_void_p, "store_kv attend"))


class Stage(NamedTuple):
    kernel: int
    arguments: Structure
    logit_rows_only: bool = False
    # A product with offloaded weights has one projection, and this returns its tiles' address.
    fetch: Callable[[], int] | None = None


class _Stage(Structure):
    _fields_ = (*_fields(c_void_p, "kernel arguments"), ("logit_rows_only", c_int32))


class Library:
    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self._handle = handle = compiler.load((KERNELS / "library.cpp").read_text())
        self.run_stages = handle.run_stages
        self.run_stages.restype = None
        self.row_function, self.convolution, self.recurrence = (
            c_void_p.in_dll(handle, name).value or 0
            for name in ("row_function", "convolution", "recurrence")
        )
        # The name is empty where the int8 product is plain C++.
        self.int8_instructions = (
            c_char_p.in_dll(handle, "int8_instructions").value or b""
        ).decode()

    def linear(self, weight_format: str) -> LinearKernels:
        return LinearKernels.in_dll(self._handle, f"linear_{weight_format}")

    def attention(self, kv_format: str) -> AttentionKernels:
        return AttentionKernels.in_dll(self._handle, f"attention_{kv_format}")


class Pipeline:
    """Stages that run one after another in a single call, which releases the GIL.

    A stage with offloaded weights starts a new call, once they have been read.
    """

    def __init__(self, library: Library, stages: Sequence[Stage]) -> None:
        self._run = library.run_stages
        self._stages = stages  # The tables hold only the addresses of their arguments.
        calls: list[list[Stage]] = []
        for stage in stages:
            if stage.fetch or not calls:
                calls.append([])
            calls[-1].append(stage)
        self._calls = [(call[0], (_Stage * len(call))(*map(_entry, call))) for call in calls]

    def run(self, batch: Batch) -> None:
        for first, table in self._calls:
            if first.fetch:
                first.arguments.projections[0].tiles = first.fetch()
            self._run(table, len(table), ctypes.byref(batch), torch.get_num_threads())


def _entry(stage: Stage) -> _Stage:
    return _Stage(stage.kernel, ctypes.addressof(stage.arguments), stage.logit_rows_only)
