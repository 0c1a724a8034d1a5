"""What a grammar worker computes: the matchers of one grammar, and what each allows next."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tokenwire_backends.constraint import NO_FORCING
from tokenwire_backends.errors import ConstraintFailed
from tokenwire_server.constraints.guesses import Guesser, has_bit

START = 0  # This is the id of the matcher that has consumed nothing.

# A verbose error quotes the answer so far. The numbers of items are ten times the defaults, which
# an object of 500 optional keys exceeds; the time that they take has its own limit.
_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=20_000, step_max_items=500_000)
_REJECTED = "doesn't satisfy the grammar"
# llguidance names its other limits itself.
_LIMIT_CAUSES = {
    "panic: ": "it passes llguidance's limit of 65,535 rules, or another of its own",
    "schema too large": "it expands beyond llguidance's limit of 50,000 subschemas",
    "too many expressions constructed": (
        f"one token passes the limit of {_LIMITS.step_lexer_fuel:,} lexer steps; "
        "use fewer counted repetitions"
    ),
}
# llguidance stops computing forced text after this many bytes.
_ENDLESS_BYTES = 10_000
_HUGE_REPETITION = re.compile(r"\{\d{5}")
_LITTLE_FUEL = LLParserLimits(initial_lexer_fuel=5 * _ENDLESS_BYTES)
_MAX_LOOKAHEAD_TOKENS = 64
_LAYOUT_BYTES = 1024  # A guess follows the layout of this much of the answer.


class Next(NamedTuple):
    """What may come at one position. With no mask, the token is forced. With one, it is a guess."""

    token: int | None
    mask: bytes  # It has a bit for each token id, the lowest first.


# Each entry holds if the answer has taken the tokens of those before it.
Lookahead: TypeAlias = Sequence[Next]


class TokenRejected(ConstraintFailed):
    """A token that was sampled under a mask is rejected only if llguidance is out of steps."""

    index = 0  # This is the token's place in the answer.


class Matchers:
    """Each matcher stays as it is until it is released, so several answers may start from it."""

    def __init__(
        self,
        tokenizer: LLTokenizer,
        end_ids: Sequence[int],
        guesser: Guesser,
        encode: Callable[[bytes], Sequence[int]],
    ) -> None:
        """The first of `end_ids` ends an answer that can go no further."""
        self._tokenizer, self._end_ids = tokenizer, end_ids
        self._guesser, self._encode, self._guesses = guesser, encode, True
        self._by_id: dict[int, tuple[LLMatcher, bytes]] = {}  # Each has the end of its text.

    def compile(self, lark: str) -> Lookahead:
        # All the text that such a repetition forces would take most of the time limit to compute.
        if _HUGE_REPETITION.search(lark):
            _check_ends(lark, LLMatcher(self._tokenizer, lark, log_level=0, limits=_LITTLE_FUEL))
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=_LIMITS)
        cause = matcher.get_error() or next(iter(matcher.get_grammar_warnings()), "")
        if any(words in cause for words in _LIMIT_CAUSES):
            raise _failure(cause)
        if cause:
            raise ConstraintFailed(cause)
        _check_ends(lark, matcher)
        # Some errors show only when the first mask is computed.
        matcher.compute_bitmask()
        if cause := matcher.get_error():
            raise _failure(cause, dead_end="no text satisfies it")
        self._by_id[START], self._guesses = (matcher, b""), not lark.endswith(NO_FORCING)
        return self._look_ahead(matcher, b"")

    def advance(
        self, source: int, tokens: Sequence[int], start: int, target: int, released: Sequence[int]
    ) -> Lookahead:
        """Make the matcher `target`. The first of `tokens` has the index `start`."""
        original, text = self._by_id[source]
        matcher, text = original.deep_copy(), text + self._tokenizer.decode_bytes(list(tokens))
        for each in released:
            self._by_id.pop(each, None)
        for index, token in enumerate(tokens, start):
            if not self._consume(matcher, token):
                if (cause := matcher.get_error()) and _REJECTED not in cause:
                    raise _failure(cause)
                rejection = TokenRejected("the answer passes one of llguidance's own limits", True)
                rejection.index = index
                raise rejection
        self._by_id[target] = (matcher, text[-_LAYOUT_BYTES:])
        return self._look_ahead(*self._by_id[target])

    def _consume(self, matcher: LLMatcher, token: int) -> bool:
        """A turn may end only on complete text."""
        return (token not in self._end_ids or matcher.is_accepting()) and matcher.consume_token(
            token
        )

    def _look_ahead(self, matcher: LLMatcher, text: bytes) -> Lookahead:
        ahead: list[Next] = []
        try:
            for each in self._likely_path(matcher, text):
                ahead.append(each)
        except ConstraintFailed:
            if not ahead:  # Otherwise the answer fails only if it gets that far.
                raise
        return ahead

    def _likely_path(self, matcher: LLMatcher, text: bytes) -> Iterator[Next]:
        """Follow the forced tokens, and one guess where there is a choice."""
        guess: deque[int] | None = None
        for index in range(_MAX_LOOKAHEAD_TOKENS):
            token, mask = self._forced(matcher), b""
            if token is None:
                mask = self._mask(matcher)
                if guess is None and self._guesses:
                    likely = self._guesser.guess(matcher, mask, text)
                    guess = deque(self._encode(likely) if likely else ())
                token = guess[0] if guess and has_bit(mask, guess[0]) else None
            if token is None:
                yield Next(None, mask)
                return
            if guess and guess.popleft() != token:
                guess.clear()
            # The answer may take other tokens, so the original stays behind.
            matcher = matcher if index else matcher.deep_copy()
            if not self._consume(matcher, token):
                raise _failure(matcher.get_error())
            yield Next(token, mask)
            if token in self._end_ids:
                return
            text += self._tokenizer.decode_bytes([token])

    def _forced(self, matcher: LLMatcher) -> int | None:
        # After an error llguidance stops too, so an answer that was cut would look complete.
        if matcher.is_error():
            raise _failure(matcher.get_error())
        if matcher.is_stopped():
            return self._end_ids[0]
        return next(iter(matcher.compute_ff_tokens()), None)

    def _mask(self, matcher: LLMatcher) -> bytes:
        mask = bytearray(matcher.compute_bitmask())
        if not matcher.is_accepting():
            for token in self._end_ids:
                mask[token // 8] &= ~(1 << token % 8)
        if matcher.is_error() or mask.count(0) == len(mask):
            raise _failure(matcher.get_error())
        return bytes(mask)


def _check_ends(lark: str, matcher: LLMatcher) -> None:
    if not lark.endswith(NO_FORCING) and len(matcher.compute_ff_bytes()) >= _ENDLESS_BYTES:
        raise ConstraintFailed(f"it can never end, or starts with {_ENDLESS_BYTES} fixed bytes")


def _failure(
    cause: str, dead_end: str = "it has led the answer into a dead end"
) -> ConstraintFailed:
    if not cause or "NoExtension" in cause:
        return ConstraintFailed(dead_end)
    named = (meaning for words, meaning in _LIMIT_CAUSES.items() if words in cause)
    return ConstraintFailed(next(named, cause.partition("\n")[0]), limit_exceeded=True)
