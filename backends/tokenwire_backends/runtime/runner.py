"""What the batch loop asks of an engine: forward passes, and a memory for each sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenwire_backends.runtime.sizing import Sizes

Logits: TypeAlias = NDArray[np.float32]

SPARE_SLOTS = 48


@dataclass(slots=True)
class Segment:
    """Tokens to append to the sequence in one slot."""

    slot: int
    start: int  # The position of the first token, which is the number that the slot holds.
    token_ids: Sequence[int]
    logit_rows: int  # How many of the last tokens need their logits.
    # A soft prompt's embeddings replace those of the first positions, whatever ids they hold.
    adapter: str = ""


class Runner(Protocol):
    """Called from the engine thread alone, and never asked to exceed its `sizes`."""

    @property
    def sizes(self) -> Sizes: ...

    @property
    def can_rewind(self) -> bool:
        """False if the state sums up its past: then only a whole sequence can be copied."""

    @property
    def spare_slots(self) -> int:
        """Slots beyond those of `sizes`, for prefixes that no running sequence holds."""

    def shortest_copy(self, slot: int) -> int:
        """The least `length` for `copy` or `trim`, if the engine drops the distant past."""

    def batch_key(self, adapter: str) -> str:
        """Only segments with equal keys may share a forward pass."""

    def run(self, segments: Sequence[Segment]) -> Logits:
        """One forward pass over segments in distinct slots: the rows asked for, in order.

        The caller may overwrite the rows; they are valid until the next call. After an error,
        the slots that took part hold nothing of use and must be freed.
        """

    def copy(self, source: int, target: int, length: int) -> None:
        """Give the empty slot `target` the first `length` tokens of `source`.

        With `can_rewind`, the two share that part of the cache.
        """

    def trim(self, slot: int, length: int) -> None:
        """Keep only the first `length` tokens. Needs `can_rewind`."""

    def free(self, slot: int) -> None:
        """Empty the slot."""

    def close(self) -> None:
        """Free the model and its cache."""
