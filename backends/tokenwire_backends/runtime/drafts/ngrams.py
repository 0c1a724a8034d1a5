"""Draft a sequence's next tokens from an earlier text that ends in the same n-gram."""

from collections.abc import Iterator
from itertools import repeat
from typing import TypeAlias

from tokenwire_backends.runtime.drafts.drafter import FreeDrafter
from tokenwire_backends.runtime.sequence import Partition, Sequence

# A continuation is a text and the index in it of the token that followed an n-gram.
_Continuation: TypeAlias = tuple[list[int], int]
_Key: TypeAlias = tuple[Partition | int, ...]  # A key is a partition followed by an n-gram.

_NGRAM = 3
# The shared index holds between one and two times this many tokens, over all partitions.
_GENERATION_TOKENS = 32_768
# These rates are how often a draft token is accepted after a match of 1, 2-3, 4-7, 8-15, and 16 or
# more tokens, until a sequence has shown its own. They count as `_PRIOR_WEIGHT` observations.
_PRIOR_RATES = (0.15, 0.3, 0.5, 0.75, 0.93)
_PRIOR_WEIGHT = 4
_LONG_MATCH = 2 ** (len(_PRIOR_RATES) - 1)


class NgramDrafter(FreeDrafter):
    name = "ngram"

    def __init__(self, *, shares_answers: bool) -> None:
        self._shared, self._shares_answers = _SharedNgrams(), shares_answers
        self._lookups: dict[Sequence, _Lookup] = {}

    def guess(self, sequence: Sequence) -> Iterator[tuple[int, float]]:
        if sequence not in self._lookups:
            self._lookups[sequence] = _Lookup(sequence, self._shared)
        return self._lookups[sequence].guess()

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        if self._shares_answers and sequence.generated:
            self._shared.add(sequence)


class _SharedNgrams:
    """The n-grams of recent answers, which later requests of the same partition draft from."""

    def __init__(self) -> None:
        self._newer: dict[_Key, _Continuation] = {}
        self._older = self._newer.copy()
        self._newer_tokens = 0

    def add(self, sequence: Sequence) -> None:
        answer = sequence.ids[max(sequence.answer_start - _NGRAM, 0) :][-_GENERATION_TOKENS:]
        if self._newer_tokens + len(answer) > _GENERATION_TOKENS:
            self._older, self._newer, self._newer_tokens = self._newer, {}, 0
        self._newer_tokens += len(answer)
        # Every token of every answer comes through here, so no Python runs for each.
        shifted = (answer[offset:] for offset in range(_NGRAM))
        keys = zip(repeat(sequence.partition), *shifted, strict=False)
        places = zip(repeat(answer), range(_NGRAM, len(answer)), strict=False)
        self._newer.update(zip(keys, places, strict=False))

    def find(self, partition: Partition, ngram: tuple[int, ...]) -> _Continuation | None:
        key: _Key = (partition, *ngram)
        return self._newer.get(key) or self._older.get(key)


class _Lookup:
    """One sequence's n-grams. Each token that follows a match shows how far to trust the next."""

    def __init__(self, sequence: Sequence, shared: _SharedNgrams) -> None:
        self._ids, self._partition, self._shared = sequence.ids, sequence.partition, shared
        self._seen = len(self._ids) - 1
        self._places = dict(_continuations(self._ids, 1))
        self._places.update(_continuations(self._ids, _NGRAM))
        # The sequence is repeating `_text`, whose next token is at `_place`, and has matched it for
        # `_match` tokens.
        self._text, self._place, self._match = self._ids, 0, 0
        self._hits = [rate * _PRIOR_WEIGHT for rate in _PRIOR_RATES]
        self._trials = [_PRIOR_WEIGHT] * len(_PRIOR_RATES)

    def guess(self) -> Iterator[tuple[int, float]]:
        while self._seen < len(self._ids):
            self._seen += 1
            self._follow(self._seen)
        chance = 1.0
        places = range(self._place, len(self._text)) if self._match else ()
        for match, place in enumerate(places, self._match):
            chance *= self._hits[_bucket(match)] / self._trials[_bucket(match)]
            yield self._text[place], chance

    def _follow(self, end: int) -> None:
        """Take in the token before `end`: extend the match, or look for a better one."""
        if self._match and self._place < len(self._text):
            hit = self._text[self._place] == self._ids[end - 1]
            self._hits[_bucket(self._match)] += hit
            self._trials[_bucket(self._match)] += 1
            self._place, self._match = self._place + 1, self._match + 1 if hit else 0
        else:
            self._match = 0
        ngram = tuple(self._ids[max(end - _NGRAM, 0) : end])
        if self._match < _LONG_MATCH:
            place = self._places.get(ngram) or self._places.get(ngram[-1:], 0)
            self._consider(self._ids, place, end)
            if shared := self._shared.find(self._partition, ngram):
                self._consider(*shared, end)
        self._places[ngram] = self._places[ngram[-1:]] = end

    def _consider(self, text: list[int], place: int, end: int) -> None:
        match, longest = 0, min(place, end, _LONG_MATCH)
        while match < longest and text[place - match - 1] == self._ids[end - match - 1]:
            match += 1
        if match > self._match:
            self._text, self._place, self._match = text, place, match


def _continuations(ids: list[int], length: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Pair each n-gram with the place of the token after it. The last n-gram has none yet."""
    ngrams = zip(*(ids[offset:] for offset in range(length)), strict=False)
    return zip(ngrams, range(length, len(ids)), strict=False)


def _bucket(match: int) -> int:
    return min(match, _LONG_MATCH).bit_length() - 1
