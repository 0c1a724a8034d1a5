"""Tokenize a long text a chunk at a time.

One call for all of it could not be stopped, would take a hundred times its size in memory, and on
llama.cpp would take time in the square of its special tokens.
"""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice, pairwise
from typing import NamedTuple, TypeAlias

from tokenwire_server.core.workers import raise_if_cancelled

Encode: TypeAlias = Callable[[str], list[int]]

_CHUNK = 8 * 2**10  # These three are numbers of characters.
_OVERLAP = 128
_SEARCH = 2 * 2**10
_WORD_END = re.compile(r"\S(?= \S)")


class _Cut(NamedTuple):
    """The end of a chunk, at which a token ends too. The next chunk starts at `overlap`."""

    overlap: int
    end: int
    overlap_tokens: int = 0


def encode_in_chunks(encode: Encode, text: str) -> list[int]:
    """Return `encode(text)`. Only in a very long word might the same text be split another way."""
    if len(text) <= _CHUNK:
        return encode(text)
    return [token for ids, _ in _chunks(encode, text, backwards=False) for token in ids]


class LazyTokens:
    """The tokens of `encode_in_chunks`, read from one end of a text only as far as is needed."""

    def __init__(self, encode: Encode, text: str, *, from_end: bool) -> None:
        self._chunks, self._from_end = _chunks(encode, text, backwards=from_end), from_end
        self._read: list[list[int]] = []
        self._characters = self._unread_characters = len(text)
        self.counted, self.is_complete = 0, False

    @property
    def estimate(self) -> int:
        """Return the number of all tokens, which is exact once the text is complete."""
        if self.is_complete:
            return self.counted
        return self.counted * self._characters // (self._characters - self._unread_characters)

    def count_beyond(self, tokens: int) -> None:
        while not self.is_complete and self.counted <= tokens:
            ids, characters = next(self._chunks)
            self._read.append(ids)
            self.counted += len(ids)
            self._unread_characters -= characters
            self.is_complete = not self._unread_characters

    def kept(self, tokens: int) -> list[int]:
        """Return up to this many tokens from the end that is read, in the text's order."""
        self.count_beyond(tokens)
        step = -1 if self._from_end else 1
        inwards = chain.from_iterable(ids[::step] for ids in self._read)
        return list(islice(inwards, tokens))[::step]


def _chunks(encode: Encode, text: str, *, backwards: bool) -> Iterator[tuple[list[int], int]]:
    """Yield the tokens of each chunk, and its number of characters.

    Each chunk but the first starts with the end of the one before, whose tokens are then dropped.
    So whatever a tokenizer does at the start of a text is dropped with them.
    """
    step = -1 if backwards else 1
    first, last = (_Cut(0, 0), _Cut(len(text), len(text)))[::step]
    places = range(_CHUNK, len(text) - _SEARCH, _CHUNK)[::step]
    cuts = filter(None, (_cut(encode, text, near) for near in places))
    for pair in pairwise(chain([first], cuts, [last])):
        before, after = pair[::step]
        ids = encode(text[before.overlap : after.end])
        yield ids[before.overlap_tokens :], after.end - before.end


def _cut(encode: Encode, text: str, near: int) -> _Cut | None:
    raise_if_cancelled()
    word_end = _WORD_END.search(text, near, near + _SEARCH)
    first = word_end.end() if word_end else near
    start = first - _OVERLAP
    across = encode(text[start : first + 2 * _OVERLAP])
    for end in range(first, min(first + _OVERLAP, len(text))):
        before = encode(text[start:end])
        if across[: len(before)] == before:
            return _Cut(start, end, len(before))
    return None
