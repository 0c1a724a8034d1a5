"""Which pairs of tokens a GGUF file's tokenizer joins, and in which order."""

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenwire_backends.loading.gguf.file import GgufFile
from tokenwire_backends.loading.gguf.words import SENTENCEPIECE, WordRules
from tokenwire_backends.loading.tokenizer import byte_level_alphabet


class Merges(NamedTuple):
    pairs: NDArray[np.uint32]  # Each row has two ids, and the first row merges first.
    # llama.cpp merges any symbols, and only then spells out those that are no tokens. These are
    # such symbols, whose ids follow those of the tokens.
    spares: list[str]

    def to_bytes(self) -> bytes:
        return json.dumps(self.spares).encode() + b"\n" + self.pairs.tobytes()

    @staticmethod
    def from_bytes(data: bytes) -> "Merges":
        spares, _, pairs = data.partition(b"\n")
        return Merges(np.frombuffer(pairs, np.uint32).reshape(-1, 2), json.loads(spares))


def find_merges(file: GgufFile, texts: Sequence[str], rules: WordRules) -> Merges:
    ids = _Ids(texts)
    for character in byte_level_alphabet() if rules.byte_level else sorted(set("".join(texts))):
        ids.add(character)
    if rules is SENTENCEPIECE:
        flat = _by_score(file.metadata["tokenizer.ggml.scores"], texts, ids)
    else:
        flat = _as_listed(file.metadata["tokenizer.ggml.merges"].texts(), ids)
    pairs = np.frombuffer(array("I", flat), np.uint64)
    # Of a pair that is listed twice, llama.cpp keeps the first rank, and the library the last.
    firsts = np.sort(np.unique(pairs, return_index=True)[1])
    return Merges(pairs[firsts].view(np.uint32).reshape(-1, 2), ids.spares)


class _Ids(dict[str, int]):
    """The id of each token and each spare."""

    def __init__(self, texts: Sequence[str]) -> None:
        super().__init__(zip(texts, range(len(texts)), strict=True))
        self._count = len(texts)
        self.spares: list[str] = []

    def add(self, text: str) -> int:
        """Return a text's id. If it has none, it becomes a spare."""
        if (token := self.get(text)) is None:
            self[text] = token = self._count + len(self.spares)
            self.spares.append(text)
        return token


def _as_listed(lines: Iterable[str], ids: _Ids) -> Iterator[int]:
    for line in lines:
        if (cut := line.find(" ", 1)) > 0:
            left, right = line[:cut], line[cut + 1 :]
            ids.add(left + right)
            yield ids.add(left)
            yield ids.add(right)


def _by_score(scores: NDArray[np.float32], texts: Sequence[str], ids: _Ids) -> Iterator[int]:
    """Yield the merges of SentencePiece, which joins any pair that spells a token.

    It takes the best score first, and of equal ones the leftmost. Scores tie among the runs of
    spaces, where putting the longest first has the same effect.
    """
    lengths, find = np.fromiter(map(len, texts), np.int32, len(texts)), ids.get
    for token in np.lexsort((-lengths, -scores[: len(texts)])).tolist():
        text = texts[token]
        for cut in range(1, len(text)):
            if (left := find(text[:cut])) is not None and (right := find(text[cut:])) is not None:
                yield left
                yield right
