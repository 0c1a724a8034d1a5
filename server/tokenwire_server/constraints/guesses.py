"""Guess the text with which an answer goes on, where its grammar leaves only the layout open.

Between two values of JSON, the next mark or key is often certain and the whitespace before it is
not. The guess lays it out as the answer has so far. It becomes draft tokens, so a wrong one costs
time and nothing else.
"""

import re
from collections.abc import Mapping
from itertools import islice

from llguidance import LLMatcher

_MAX_GUESS_BYTES = 128
_SPECIAL_TOKEN = b"\xff"  # llguidance starts a special token's bytes with this.
_OPENERS, _CLOSERS = (b"{", b"["), (b"}", b"]")
_INDENT = re.compile(rb"\n([ \t]+)\S")
_COMPACT = re.compile(rb'":\S')


def has_bit(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


class Guesser:
    def __init__(self, byte_tokens: Mapping[int, int]) -> None:
        """`byte_tokens` has the token of each single byte."""
        self._byte_tokens = byte_tokens
        # A backslash is left out, since it only begins another way to write a character.
        self._visible = [pair for pair in byte_tokens.items() if pair[0] > 32 and pair[0] != 92]

    def guess(self, matcher: LLMatcher, mask: bytes, answer: bytes) -> bytes:
        """Return what is likely to follow `answer`, after which the matcher has this mask."""
        if len(self._next_bytes(mask)) > 1:
            return b""
        matcher, text = matcher.deep_copy(), answer
        while len(text) - len(answer) < _MAX_GUESS_BYTES and not matcher.is_accepting():
            if forced := matcher.compute_ff_bytes():
                more = forced.partition(_SPECIAL_TOKEN)[0][:_MAX_GUESS_BYTES]
            else:
                more = self._likely(matcher, text, is_token_end=text is answer)
            if not (more and self._takes(matcher, more)):
                break
            text += more
            matcher.consume_tokens([self._byte_tokens[byte] for byte in more])
        return text[len(answer) :]

    def _likely(self, matcher: LLMatcher, text: bytes, *, is_token_end: bool) -> bytes:
        choices = self._next_bytes(matcher.compute_bitmask())
        if len(choices) > 1:  # Of a value, only the space before it can be guessed.
            return _whitespace(text, choices, False) if text.endswith(b":") else b""
        spaced = _whitespace(text, choices, is_token_end) + choices
        return spaced if self._takes(matcher, spaced) else choices

    def _next_bytes(self, mask: bytes) -> bytes:
        """Return up to two of the visible bytes that may come next."""
        return bytes(islice((byte for byte, token in self._visible if has_bit(mask, token)), 2))

    def _takes(self, matcher: LLMatcher, text: bytes) -> bool:
        tokens = [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]
        return matcher.validate_tokens(tokens) == len(text)


def _whitespace(text: bytes, mark: bytes, is_token_end: bool) -> bytes:
    """Return the whitespace that is still to come before a mark, or before a special token."""
    solid = text.rstrip()
    last, begun, line = solid[-1:], text[len(solid) :], solid.rpartition(b"\n")[2]
    indent = line[: len(line) - len(line.lstrip())]
    unit = first[1] if (first := _INDENT.search(text)) else b"  "
    inside = line.lstrip(b" \t]}")
    is_inline = sum(map(inside.count, _OPENERS)) > sum(map(inside.count, _CLOSERS))
    # Had a bracket been followed by no line break, its token would have gone on with a quote.
    if last in _OPENERS and (indent or is_token_end):
        wanted = b"\n" + indent + unit
    elif indent and not is_inline and (last == b"," or mark in _CLOSERS):
        wanted = b"\n" + (indent.removesuffix(unit) if mark in _CLOSERS else indent)
    elif last in (b",", b":") and not _COMPACT.search(text):
        wanted = b" "
    else:
        wanted = b"" if mark else b"\n"
    if wanted.startswith(begun):
        return wanted[len(begun) :]
    # A tokenizer leaves the last space of an indentation to the token after it.
    return b" " if begun.endswith(b" ") and b"\n" in begun else b""
