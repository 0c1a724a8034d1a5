"""Matrices as a file stores them, which go into tiles with no change to any weight."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Stored(Protocol):
    """A matrix, as [out, in], in which a row is a run of blocks in one of `FORMATS`."""

    @property
    def format(self) -> str: ...

    @property
    def out_features(self) -> int: ...

    @property
    def in_features(self) -> int: ...

    def read(self, rows: range) -> NDArray[np.uint8]:
        """Return the bytes of these rows, as [row, byte]."""


@dataclass(frozen=True, eq=False)
class Stacked:
    """The rows of matrices that have one format and one width, one below the other."""

    parts: tuple[Stored, ...]
    order: NDArray[np.int64] | None = None  # Row `n` is then the stack's row `order[n]`.

    def __post_init__(self) -> None:
        if len({(part.format, part.in_features) for part in self.parts}) > 1:
            formats = " and ".join(part.format for part in self.parts)
            raise NotImplementedError(f"one of its layers mixes {formats}")

    @property
    def format(self) -> str:
        return self.parts[0].format

    @property
    def out_features(self) -> int:
        whole = sum(part.out_features for part in self.parts)
        return whole if self.order is None else len(self.order)

    @property
    def in_features(self) -> int:
        return self.parts[0].in_features

    def read(self, rows: range) -> NDArray[np.uint8]:
        wanted = np.asarray(rows) if self.order is None else self.order[rows.start : rows.stop]
        result = np.empty((len(rows), self.parts[0].read(range(1)).shape[1]), np.uint8)
        for part in self.parts:
            if len(own := wanted[is_own := (wanted >= 0) & (wanted < part.out_features)]):
                result[is_own] = part.read(range(own.min(), own.max() + 1))[own - own.min()]
            wanted = wanted - part.out_features
        return result
