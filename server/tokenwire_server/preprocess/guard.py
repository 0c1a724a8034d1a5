"""Keep a caller's text from becoming a special token, or a part of one."""

import re
from collections.abc import Collection
from functools import partial
from itertools import groupby
from typing import Any

from tokenwire_backends import Tokenizer
from tokenwire_server.core.workers import raise_if_cancelled
from tokenwire_server.preprocess.chunks import encode_in_chunks

_FIRST_STAND_IN = 0xD800
_STAND_IN = re.compile("([\ud800-\udbff])")
_ESCAPE = re.compile(r"\\(?:u(d[89ab]..)|.)")


class _Disguised(str):
    """A text whose stand-ins survive when a template prints the list or dict that holds it."""

    def __repr__(self) -> str:
        return _ESCAPE.sub(lambda m: chr(int(m[1], 16)) if m[1] else m[0], super().__repr__())


class SpecialTokenGuard:
    """Hides special-token text from the template, and tokenizes it as plain text.

    `disguise` swaps one character of each such text for a lone surrogate. No request can hold
    one, since it is not valid UTF-8, so whatever still spells a special token after rendering
    was written by the template.

    The start or end of a text is disguised too if its neighbour could complete a token, as when a
    template writes a key between "<" and ">". `literals` are the template's own texts.
    """

    def __init__(self, tokenizer: Tokenizer, literals: Collection[str] = ()) -> None:
        self._tokenizer = tokenizer
        spellings = tokenizer.vocabulary.special_tokens().keys()
        self._special = re.compile(f"({_any_of(spellings)})")
        # Few tokens begin with a letter, as ChatGLM's "sop" does, and many texts end with one.
        starts = {s[:end] for s in spellings if not s[0].isalnum() for end in range(1, len(s))}
        begun = rf"{_any_of(spellings)}|{_any_of(starts)}\s*\Z"
        self._begun = re.compile(begun)
        # The lookahead finds each of several special tokens that overlap.
        self._first_character = re.compile(f"(?={begun}).", re.DOTALL)
        rests, middles = _continuations(spellings, literals)
        self._continued = re.compile(rf"\s*(?={_any_of(rests)}|{_any_of(middles)}\s*\Z)")
        initials = sorted({text[0] for text in (*spellings, *rests)})
        self._stand_ins = {c: chr(_FIRST_STAND_IN + i) for i, c in enumerate(initials)}
        self._originals = {stand_in: c for c, stand_in in self._stand_ins.items()}

    def disguise(self, value: Any) -> Any:
        """Disguise a text, or each key and text of a JSON value."""
        if isinstance(value, str):
            return self._disguise_text(value)
        if isinstance(value, dict):
            return {self._disguise_text(key): self.disguise(each) for key, each in value.items()}
        return list(map(self.disguise, value)) if isinstance(value, list) else value

    def settle(self, rendered: str) -> str:
        """Keep only the stand-ins that do break a special token, now that neighbours are known."""
        if not is_disguised(rendered):
            return rendered
        return self._special.sub(lambda m: rendered[m.start() : m.end()], self.reveal(rendered))

    def reveal(self, text: str) -> str:
        for stand_in in set(_STAND_IN.findall(text)):
            text = text.replace(stand_in, self._originals[stand_in])
        return text

    def encode(self, rendered: str) -> list[int]:
        """Tokenize rendered text. With nothing disguised, the ids are the tokenizer's own."""
        if not is_disguised(rendered):
            return encode_in_chunks(self._tokenizer.encode, rendered)
        ids: list[int] = []
        # Tokenizers cut at special tokens first, so cutting there changes no other token.
        for disguised, parts in groupby(self._special.split(rendered), is_disguised):
            raise_if_cancelled()
            text = "".join(parts)
            if disguised:
                encode = partial(self._tokenizer.encode_plain, after_special=bool(ids))
                ids += encode_in_chunks(encode, self.reveal(text))
            elif text:
                ids += encode_in_chunks(self._tokenizer.encode, text)
        return ids

    def _disguise_text(self, text: str) -> str:
        disguised = text
        if self._begun.search(text):
            disguised = self._first_character.sub(self._stand_in, text)
        if continued := self._continued.match(text):
            at = continued.end()
            disguised = disguised[:at] + self._stand_ins[text[at]] + disguised[at + 1 :]
        return text if disguised is text else _Disguised(disguised)

    def _stand_in(self, match: re.Match[str]) -> str:
        raise_if_cancelled()
        return self._stand_ins[match[0]]


def is_disguised(text: str) -> bool:
    return not text.isascii() and bool(_STAND_IN.search(text))


def _continuations(
    spellings: Collection[str], literals: Collection[str]
) -> tuple[set[str], set[str]]:
    """Return the texts that make a special token after a literal, and those between two."""
    longest = max(map(len, spellings), default=0)
    ends = {text[-size:] for text in literals for size in range(1, longest)}
    starts = {text[:size] for text in literals for size in range(1, longest)}
    rests = {
        spelling[cut:]
        for spelling in spellings
        for cut in range(1, len(spelling))
        if spelling[:cut] in ends and not spelling[0].isalnum()
    }
    return rests, {r[:cut] for r in rests for cut in range(1, len(r)) if r[cut:] in starts}


def _any_of(words: Collection[str]) -> str:
    """Match the longest of `words`. The pattern is a trie, since some models have thousands."""
    if not words:
        return "(?!)"
    branches = [
        re.escape(initial) + _any_of([word[1:] for word in group])
        for initial, group in groupby(sorted(filter(None, words)), lambda word: word[0])
    ]
    if not branches:
        return ""
    if "" in words:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
