"""What a model computes for one token, as a list of operations on buffers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from tokenwire_backends.transformers.cpu.linear import NativeLinear
from tokenwire_backends.transformers.kv_pool import AttentionInputs


@dataclass(eq=False)
class Buffer:
    """The storage of a tensor, as floats. Each token has its own, unless it is a constant."""

    size: int
    constant: torch.Tensor | None = None


class View(NamedTuple):
    """A tensor within a buffer, so that a reshape or a slice needs no operation."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(eq=False)
class RowOp:
    """An ATen operator. Its arguments are by name, with a `View` for each tensor."""

    name: str
    arguments: dict[str, Any]
    inputs: list[View]
    outputs: list[View]


@dataclass(eq=False)
class LinearOp:
    """One or more layers that read the same input, with an output for each."""

    inputs: list[View]
    layers: list[NativeLinear] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)


@dataclass(eq=False)
class AttentionOp:
    example: AttentionInputs
    inputs: list[View]
    outputs: list[View]


Op: TypeAlias = RowOp | LinearOp | AttentionOp


@dataclass(frozen=True)
class Graph:
    inputs: dict[str, View]  # These are by the name of the model's argument.
    ops: list[Op]
    output: View
