"""Weights in the kernels' layout, and the stages that multiply by them. None of it needs torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tokenwire_backends.transformers.cpu.compiler.arguments import NUMPY_TYPES, Array
from tokenwire_backends.transformers.cpu.compiler.isa import PANEL
from tokenwire_backends.transformers.cpu.compiler.jit import Stage, batch_arguments, stage
from tokenwire_backends.transformers.cpu.graph import Temporaries, Temporary
from tokenwire_backends.transformers.cpu.kernels import linear as kernels
from tokenwire_backends.transformers.cpu.kernels.formats import Format
from tokenwire_backends.transformers.cpu.memory import Arena, Tiles
from tokenwire_backends.transformers.cpu.stored import Stored
from tokenwire_backends.transformers.cpu.threads import Pipeline

_WEIGHTS_AT_A_TIME, _HUGE_PAGE_BYTES = 2**24, 2**21


@dataclass
class Packer:
    """Where packed weights go, and whether floats are quantized."""

    quantize: str | None = None
    arena: Arena = field(default_factory=Arena)
    release: Callable[[Any], None] = lambda _: None  # This is told which tensors have been read.
    weights: int = 0  # This many have been packed.

    def store(self, format: Format, matrix: Stored) -> list[Tiles]:
        size = -(-matrix.out_features // PANEL), _panel_bytes(format, matrix)
        weights = matrix.out_features * matrix.in_features
        return list(self.arena.store(*size, partial(self._pack, format, matrix), weights=weights))

    def store_each(self, format: Format, count: int, read: Callable[[int], Stored]) -> Array:
        """Return a row of tiles for each of several matrices of one shape, read one at a time."""
        panels = range(-(-(first := read(0)).out_features // PANEL))
        size = len(panels) * _panel_bytes(format, first)
        tiles = self.arena.zeros(count * size)[: count * size].reshape(count, size)
        # One matrix may be smaller than a huge page, which one thread would clear as the rest wait.
        pages = stage(kernels.touch, zeros=tiles, size=tiles.size, page_size=_HUGE_PAGE_BYTES)
        Pipeline([pages]).run(batch_arguments())
        for index, own in enumerate(tiles):
            self._pack(format, read(index), panels, own)
        return tiles

    def _pack(self, format: Format, matrix: Stored, panels: range, tiles: Array) -> None:
        step = max(_WEIGHTS_AT_A_TIME // matrix.in_features // PANEL, 1)
        for done in range(0, len(panels), step):
            own = panels[done : done + step]
            rows = range(own.start * PANEL, min(own.stop * PANEL, matrix.out_features))
            packing = stage(
                kernels.pack,
                format=format,
                weights=typed_rows(matrix, rows),
                out_features=len(rows),
                in_features=matrix.in_features,
                tiles=tiles[done * _panel_bytes(format, matrix) :],
            )
            Pipeline([packing]).run(batch_arguments())
            self.weights += len(rows) * matrix.in_features


def typed_rows(matrix: Stored, rows: range) -> Array:
    """Return rows of floats as such, and rows of blocks as bytes."""
    return matrix.read(rows).view(NUMPY_TYPES.get(matrix.format, np.int8))


def prepared_words(format: Format, in_features: int) -> int:
    """Return the size of one row of inputs in the format's own form."""
    return -(-in_features // format.depth) * (format.depth // format.group) * format.input_words


def _panel_bytes(format: Format, matrix: Stored) -> int:
    return -(-matrix.in_features // format.depth) * format.tile_bytes


class PackedMatrix(NamedTuple):
    format: Format
    tiles: list[Tiles]
    bias: Array  # The bias is padded to whole panels.


@dataclass
class Projections:
    """Matrices of one format that read one input. Calling this builds their stages."""

    matrices: list[PackedMatrix]

    def __call__(self, temporaries: Temporaries, inputs: Array, *outputs: Array) -> list[Stage]:
        format, (rows, width) = self.matrices[0].format, inputs.shape
        prepared = temporaries["prepared", Temporary(prepared_words(format, width)), rows]
        bind = partial(stage, format=format, prepared=prepared, in_features=width)
        stages = [bind(kernels.prepare, inputs=inputs)]
        # All resident tiles are one product, and each offloaded chunk is another.
        products: dict[Any, list[tuple[Tiles, dict[str, Any]]]] = {}
        for part, projection in self._parts(outputs):
            products.setdefault(part.fetch, []).append((part, projection))
        for fetch, parts in products.items():
            panels = sum(len(part.panels) for part, _ in parts)
            product = bind(kernels.multiply, panels=panels, projections=[each for _, each in parts])
            stages.append(product._replace(fetch=fetch))
        return stages

    def _parts(self, outputs: tuple[Array, ...]) -> Iterator[tuple[Tiles, dict[str, Any]]]:
        for matrix, output in zip(self.matrices, outputs, strict=True):
            for part in matrix.tiles:
                own = slice(part.panels.start * PANEL, part.panels.stop * PANEL)
                fields = part.memory, matrix.bias[own], output[:, own], len(output[0, own])
                yield part, dict(zip(kernels.Projection._fields, fields, strict=True))
