"""Turn token ids into text, one token at a time."""

import codecs
from collections.abc import Container, Iterable, Sequence

from tokenwire_backends import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """It works on each token's bytes, so only an unfinished character is ever held back.

    Comparing successive decodes instead would mistake a real U+FFFD for an unfinished character,
    and would lose the space that a SentencePiece decoder strips from the first token.
    """

    def __init__(
        self, vocabulary: Vocabulary, *, keep_special_tokens: bool, markers: Container[int] = ()
    ) -> None:
        """`markers` are special tokens that a later stage looks for, so they are spelled out."""
        self._markers = markers
        self._pieces = vocabulary.pieces
        self._hidden = frozenset() if keep_special_tokens else vocabulary.special_ids
        self._decoder = _Utf8Decoder(errors="replace")

    def feed(self, token: int) -> str:
        hidden = token in self._hidden and token not in self._markers
        return "" if hidden else self._decoder.decode(self._pieces[token])

    def feed_all(self, tokens: Sequence[int]) -> str:
        """Return what feeding them one by one would, joined."""
        if self._hidden.isdisjoint(tokens):
            return self._decoder.decode(b"".join([self._pieces[token] for token in tokens]))
        return "".join(map(self.feed, tokens))

    def finish(self) -> str:
        """Return U+FFFD if the tokens stopped in the middle of a character."""
        return self._decoder.decode(b"", final=True)


def detokenize(vocabulary: Vocabulary, ids: Iterable[int], *, keep_special_tokens: bool) -> str:
    """Decode `ids`. Without a BOS they continue some text, so a leading space is real."""
    detokenizer = Detokenizer(vocabulary, keep_special_tokens=keep_special_tokens)
    parts = []
    after_bos = False
    for token in ids:
        text = detokenizer.feed(token)
        parts.append(text.removeprefix(" ") if after_bos and vocabulary.adds_space else text)
        after_bos = token == vocabulary.bos_id
    return "".join(parts) + detokenizer.finish()
