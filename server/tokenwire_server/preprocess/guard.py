"""Keep special-token text inside a message from becoming a special token."""

import re
from collections.abc import Collection
from functools import partial
from itertools import groupby

from tokenwire_backends import Tokenizer
from tokenwire_server.core.workers import checkpoint
from tokenwire_server.preprocess.chunks import encode_in_chunks

_FIRST_STAND_IN = 0xD800


class SpecialTokenGuard:
    """It hides special-token text from the template, and tokenizes it as plain text.

    `disguise` swaps the first character of each such text for a lone surrogate. No request can
    hold one, since it is not valid UTF-8, so whatever still spells a special token after
    rendering was written by the template.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        spellings = tokenizer.vocabulary.special_tokens().keys()
        any_special = _any_of(spellings) if spellings else "(?!)"
        self._special = re.compile(f"({any_special})")
        # The lookahead finds each of several special tokens that overlap.
        self._first_character = re.compile(f"(?={any_special}).", re.DOTALL)
        initials = sorted({spelling[0] for spelling in spellings})
        self._stand_ins = {c: chr(_FIRST_STAND_IN + i) for i, c in enumerate(initials)}

    def disguise(self, text: str) -> str:
        if not self._special.search(text):
            return text
        return self._first_character.sub(self._stand_in, text)

    def reveal(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
        return text

    def encode(self, rendered: str) -> list[int]:
        """Tokenize rendered text. With nothing disguised, the ids are the tokenizer's own."""
        if not self._is_disguised(rendered):
            return encode_in_chunks(self._tokenizer.encode, rendered)
        ids: list[int] = []
        # Tokenizers cut at special tokens first, so cutting there changes no other token.
        for disguised, parts in groupby(self._special.split(rendered), self._is_disguised):
            checkpoint()
            text = "".join(parts)
            if disguised:
                encode = partial(self._tokenizer.encode_plain, after_special=bool(ids))
                ids += encode_in_chunks(encode, self.reveal(text))
            elif text:
                ids += encode_in_chunks(self._tokenizer.encode, text)
        return ids

    def _stand_in(self, match: re.Match[str]) -> str:
        checkpoint()
        return self._stand_ins[match[0]]

    def _is_disguised(self, text: str) -> bool:
        return any(stand_in in text for stand_in in self._stand_ins.values())


def _any_of(words: Collection[str]) -> str:
    """Match the longest of `words`. The pattern is a trie, since some models have thousands."""
    branches = [
        re.escape(initial) + _any_of([word[1:] for word in group])
        for initial, group in groupby(sorted(filter(None, words)), lambda word: word[0])
    ]
    if not branches:
        return ""
    if "" in words:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
