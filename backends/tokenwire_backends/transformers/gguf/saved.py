"""A checked program as bytes. It holds no weights of the file, only where they lie in it."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from tokenwire_backends.transformers.cache import Pool
from tokenwire_backends.transformers.cpu.compiler.arguments import Array
from tokenwire_backends.transformers.cpu.graph import Graph
from tokenwire_backends.transformers.cpu.kernels.formats import Format
from tokenwire_backends.transformers.cpu.matrices import Packer
from tokenwire_backends.transformers.cpu.memory import Tiles
from tokenwire_backends.transformers.cpu.stored import Stored


class SavedProgram(NamedTuple):
    graph: Graph
    blocks: Pool  # The graph refers to these three, which are empty.
    window_blocks: Pool
    states: Pool
    can_truncate: bool
    hidden_size: int


class SavedModel(NamedTuple):
    program: SavedProgram
    prediction: SavedProgram | None  # This is the layer for multi-token prediction.
    warnings: list[str]  # The process that traces has no log.
    window: int | None
    short_window: int | None  # This is LongRoPE's, if the context may be longer.
    versions: dict[str, str]


class _Recipe(NamedTuple):
    format: Format
    matrices: list[Stored]


@dataclass
class RecordingPacker(Packer):
    """A packer that remembers what each array of tiles was made from, by the array's `id`."""

    recipes: dict[int, _Recipe] = field(default_factory=dict)
    _arrays: list[Array] = field(default_factory=list)  # No id is reused while these live.

    def store(self, format: Format, matrix: Stored) -> list[Tiles]:
        [tiles] = super().store(format, matrix)
        self._record(tiles.memory, format, [matrix])
        return [tiles]

    def store_each(self, format: Format, count: int, read: Callable[[int], Stored]) -> Array:
        tiles = super().store_each(format, count, read)
        self._record(tiles, format, list(map(read, range(count))))
        return tiles

    def _record(self, tiles: Array, format: Format, matrices: list[Stored]) -> None:
        self._arrays.append(tiles)
        self.recipes[id(tiles)] = _Recipe(format, matrices)


def save(model: SavedModel, packer: RecordingPacker) -> bytes:
    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return id(value) if id(value) in packer.recipes else None

    pickle.dump(packer.recipes, stream := io.BytesIO())
    Pickler(stream).dump(model)
    return stream.getvalue()


def restore(data: bytes) -> SavedModel:
    """Pack the weights again. `data` is run as code, so it must come from a private cache."""
    recipes, packer = pickle.load(stream := io.BytesIO(data)), Packer()

    @cache
    def tiles(key: int) -> Array:
        format, matrices = recipes[key]
        return packer.store_each(format, len(matrices), matrices.__getitem__)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> Array:
            return tiles(key)

    model: SavedModel = Unpickler(stream).load()
    return model
