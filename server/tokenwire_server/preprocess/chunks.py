"""Tokenize a long text a chunk at a time.

One call for all of it could not be stopped, would take a hundred times its size in memory, and on
llama.cpp would take time in the square of its special tokens.
"""

import re
from collections.abc import Callable, Iterator

from tokenwire_server.core.workers import raise_if_cancelled

_CHUNK = 8 * 2**10  # These three are numbers of characters.
_OVERLAP = 128
_SEARCH = 2 * 2**10
_WORD_END = re.compile(r"\S(?= \S)")


def encode_in_chunks(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Return `encode(text)`. Only in a very long word might the same text be split another way.

    Each chunk but the first starts with the end of the one before, whose tokens are then dropped.
    So whatever a tokenizer does at the start of a text is dropped with them.
    """
    ids: list[int] = []
    start = repeated = 0
    for overlap, end, overlap_tokens in _cuts(encode, text):
        ids += encode(text[start:end])[repeated:]
        start, repeated = overlap, overlap_tokens
    return ids + encode(text[start:])[repeated:]


def _cuts(encode: Callable[[str], list[int]], text: str) -> Iterator[tuple[int, int, int]]:
    """Yield the start of each overlap, its end, at which a token ends too, and its tokens."""
    for near in range(_CHUNK, len(text) - _SEARCH, _CHUNK):
        raise_if_cancelled()
        word_end = _WORD_END.search(text, near, near + _SEARCH)
        first = word_end.end() if word_end else near
        start = first - _OVERLAP
        across = encode(text[start : first + 2 * _OVERLAP])
        for end in range(first, first + _OVERLAP):
            before = encode(text[start:end])
            if across[: len(before)] == before:
                yield start, end, len(before)
                break
