"""Who holds what in the runner's slots, so that a prefix is computed once.

A sequence starts from the longest prefix that any slot holds, running or not. When it leaves, its
slot stays as it is until the room or the slot is needed.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from tokenwire_backends.runtime.runner import Runner
from tokenwire_backends.runtime.sequence import Sequence

# Less than this saves nothing, and would scatter a sequence's cells.
_LEAST_PREFIX = 4


class _Span(NamedTuple):
    """Cells that one sequence computed. Whoever holds one of them holds all before it."""

    author: int
    start: int
    end: int


@dataclass(eq=False, slots=True)
class _Entry:
    slot: int
    partition: tuple[str, str]
    ids: list[int]  # The slot holds the first `length`.
    author: int
    length: int = 0
    borrowed: list[_Span] = field(default_factory=list)

    def spans(self, length: int) -> list[_Span]:
        own = _Span(self.author, self.borrowed[-1].end if self.borrowed else 0, length)
        held = (*self.borrowed, own)
        return [_Span(who, start, min(end, length)) for who, start, end in held if start < length]


class Cache:
    def __init__(self, runner: Runner, *, sharing: bool) -> None:
        self._runner = runner
        self._sharing = sharing
        self._free_slots = list(reversed(range(runner.sizes.slots + runner.spare_slots)))
        self._seated: dict[Sequence, _Entry] = {}
        self._idle: dict[_Entry, None] = {}  # The least recently used first.
        self._authors = count()
        self._cells = 0

    @property
    def use(self) -> float:
        """The share of the cache that running sequences hold."""
        return _count_cells(self._seated.values()) / self._runner.sizes.cache_tokens

    def longest_prefix(self, sequence: Sequence) -> int:
        return self._best_source(sequence)[1]

    def seat(self, sequence: Sequence) -> None:
        """Give it a slot that holds as much of it as any does."""
        source, length = self._best_source(sequence)
        if source in self._idle:
            self._idle[source] = self._idle.pop(source)
        if not self._free_slots and (oldest := next(iter(self._idle))) is not source:
            self._drop(oldest)
        if self._free_slots:
            slot = self._free_slots.pop()
            if source:
                self._runner.copy(source.slot, slot, length)
        else:
            slot = self._take_over(oldest, length)
        shares_cells = source and self._runner.can_rewind
        borrowed = source.spans(length) if source and shares_cells else []
        entry = _Entry(
            slot, sequence.partition, sequence.ids, next(self._authors), length, borrowed
        )
        self._seated[sequence] = entry
        sequence.slot, sequence.computed = slot, length
        self._cells = self._count_all()

    def record(self, sequence: Sequence, written: int) -> None:
        """After a pass that has left `written` tokens in its slot, some of them wrong guesses."""
        entry = self._seated[sequence]
        if written > sequence.computed:
            self._runner.trim(entry.slot, sequence.computed)
        self._cells += sequence.computed - entry.length
        entry.length = sequence.computed

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        entry = self._seated.pop(sequence)
        sequence.computed = 0
        if not (keep and self._sharing and entry.length >= _LEAST_PREFIX):
            self._drop(entry)
            return
        others = list(self._idle)
        self._idle[entry] = None
        # A conversation leaves one entry, not one for each turn.
        for other in others:
            if self._covers(other, entry):
                self._drop(entry)
                return
            if self._covers(entry, other):
                self._drop(other)

    def make_room(self, tokens: int) -> bool:
        """Drop idle prefixes until this many more tokens fit. False if they cannot."""
        while (short := self._cells + tokens > self._runner.sizes.cache_tokens) and self._idle:
            self._drop(next(iter(self._idle)))
        return not short

    def _best_source(self, sequence: Sequence) -> tuple[_Entry | None, int]:
        best, longest = None, _LEAST_PREFIX - 1
        if not self._sharing or sequence.suspect:
            return None, 0
        for entry in (*self._seated.values(), *self._idle):
            limit = min(entry.length, sequence.first_row)
            if entry.partition == sequence.partition:
                length = common_prefix(entry.ids, sequence.ids, limit, above=longest)
                if length and self._can_copy(entry, length):
                    best, longest = entry, length
        return best, longest if best else 0

    def _can_copy(self, entry: _Entry, length: int) -> bool:
        runner = self._runner
        return length == entry.length or (
            runner.can_rewind and length >= runner.shortest_copy(entry.slot)
        )

    def _covers(self, long: _Entry, short: _Entry) -> bool:
        length = short.length
        return (
            long.partition == short.partition
            and length <= long.length
            and bool(common_prefix(long.ids, short.ids, length, above=length - 1))
            and self._can_copy(long, length)
        )

    def _take_over(self, entry: _Entry, length: int) -> int:
        del self._idle[entry]
        if length < entry.length:
            self._runner.trim(entry.slot, length)
        return entry.slot

    def _drop(self, entry: _Entry) -> None:
        self._idle.pop(entry, None)
        self._runner.free(entry.slot)
        self._free_slots.append(entry.slot)
        self._cells = self._count_all()

    def _count_all(self) -> int:
        return _count_cells((*self._seated.values(), *self._idle))


def common_prefix(a: list[int], b: list[int], limit: int, *, above: int) -> int:
    """How many of their first `limit` ids are equal; 0 unless that is more than `above`."""
    if limit <= above or a[above] != b[above] or a[:above] != b[:above]:
        return 0
    return above + bisect_left(
        range(above, limit), True, key=lambda i: a[above : i + 1] != b[above : i + 1]
    )


def _count_cells(entries: Iterable[_Entry]) -> int:
    held: dict[int, int] = {}
    for entry in entries:
        for author, start, end in entry.spans(entry.length):
            held[author] = max(held.get(author, 0), end - start)
    return sum(held.values())
