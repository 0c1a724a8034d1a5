"""The adapter for what an engine keeps in each slot: its own KV, or a recurrent state.

Where that is KV, the blocks of `layers.py` only count its tokens.
"""

from tokenwire_backends.runtime.runner import KvStore
from tokenwire_backends.runtime.sequence import NO_SLOT, KvHolder, Sequence

# A sequence is wanted as it stands after this many tokens.
Stop = tuple[Sequence, int]


class Slots:
    """Slots that can be cut after any token. Those of a paged engine without states are empty."""

    needs_saved_states = False
    shares_blocks = True  # A copy takes no more room for the KV that it has from its source.

    def __init__(self, store: KvStore, running: int) -> None:
        self._store = store
        self._free = list(reversed(range(running + store.spare_slots)))

    @property
    def are_full(self) -> bool:
        return not self._free

    def can_resume(self, source: KvHolder, length: int) -> bool:
        return True

    def chunk_ends(self, stops: list[Stop]) -> list[Stop]:
        """Return the stops that a step must not run past, since it would lose their state."""
        return []

    def copy(self, source: KvHolder, target: KvHolder) -> None:
        """Give the target a free slot, with as many of the source's tokens as it has computed."""
        target.slot = self._free.pop()
        if target.computed:
            self._store.copy(source.slot, target.slot, target.computed)

    def truncate(self, holder: KvHolder) -> None:
        self._store.truncate(holder.slot, holder.computed)

    def release(self, holder: KvHolder) -> None:
        if holder.slot != NO_SLOT:
            self._store.free(holder.slot)
            self._free.append(holder.slot)


class WindowSlots(Slots):
    """Slots from which the engine itself drops the KV that has left a sliding window."""

    needs_saved_states = True

    def can_resume(self, source: KvHolder, length: int) -> bool:
        return length == source.computed or length >= self._store.shortest_prefix(source.slot)

    def chunk_ends(self, stops: list[Stop]) -> list[Stop]:
        # One copy can go back into the last step, but it may overwrite what another would need.
        if len(stops) > 1:
            return stops
        return [(each, end) for each, end in stops if end < self._store.shortest_prefix(each.slot)]


class RecurrentSlots(Slots):
    """Slots that can be copied only as they stand at the end of a step."""

    needs_saved_states = True

    def __init__(self, store: KvStore, running: int) -> None:
        super().__init__(store, running)
        self.shares_blocks = store.shares_blocks

    def can_resume(self, source: KvHolder, length: int) -> bool:
        return length == source.computed

    def chunk_ends(self, stops: list[Stop]) -> list[Stop]:
        return stops


def slots_of(store: KvStore, running: int) -> Slots:
    """Return the slots of an engine that runs this many sequences at once."""
    if not store.can_truncate:
        return RecurrentSlots(store, running)
    return (WindowSlots if store.drops_old_kv else Slots)(store, running)
