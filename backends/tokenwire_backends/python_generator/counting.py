"""Count the tokens of an answer that arrives as text, and hold it to its limit."""

from bisect import bisect_right

from tokenwire_backends.interface import TextStep, Tokenizer
from tokenwire_backends.python_generator.deltas import Yielded, utf8_length
from tokenwire_backends.python_generator.tokenizer import estimated_tokens

# Text before a space tokenizes the same whatever follows, so only this much is counted again.
_RECOUNTED_CHARACTERS = 256


class Counter:
    """A counter that uses the tokenizer, or else the loop's own count, or else an estimate."""

    def __init__(
        self, tokenizer: Tokenizer | None, max_tokens: int, limit_was_passed: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._limit_was_passed = limit_was_passed
        self._tokens = 0
        self._bytes = self._pieces = 0
        self._settled_tokens = 0
        self._tail = ""
        self._claims = Yielded("")

    def step(self, text: str, claims: Yielded | None) -> TextStep:
        """Return the step for new `text`, taken from the yield `claims` (`None` at the end)."""
        if claims and claims.text and (text or claims.text != self._claims.text):
            self._pieces += 1  # A piece counts even while its text is held back.
        self._claims = claims or self._claims
        if self._tokenizer:
            text, over = self._count(self._tokenizer, text)
        else:
            over = self._estimate(text, claims)
        return TextStep(
            text=text,
            answer_tokens=min(self._tokens, self._max_tokens),
            prompt_tokens=self._claims.prompt_tokens,
            last=over or claims is None,
            cut_short=over or (claims is None and self._ended_at_a_limit()),
        )

    def _estimate(self, text: str, claims: Yielded | None) -> bool:
        """Count with no tokenizer, and tell whether the answer has reached its limit.

        A piece may be one character, and a token may be a long word. So both the pieces and the
        bytes must reach the limit to end an answer, while the bytes alone give its final count.
        """
        self._bytes += utf8_length(text)
        by_bytes = estimated_tokens(self._bytes)
        if claims:
            claimed, estimate = claims.least_tokens, min(by_bytes, self._pieces)
        else:
            # A loop that ends with just as many pieces as it may have tokens has met that limit.
            # Any other ended by itself, and must not look as if it had been cut.
            limit, claimed = self._max_tokens, self._claims.answer_tokens
            estimate = limit if self._pieces == limit else min(by_bytes, limit - 1)
        self._tokens = max(self._tokens, estimate if claimed is None else claimed)
        return self._tokens >= self._max_tokens

    def _count(self, tokenizer: Tokenizer, text: str) -> tuple[str, bool]:
        """Return the part of `text` that fits the limit, and whether any of it did not."""

        def total(length: int) -> int:
            tail = self._tail + text[:length]
            return self._settled_tokens + len(tokenizer.encode_plain(tail, after_special=True))

        tokens = total(len(text))
        # Half a word can take more tokens than the whole, and usage must never fall.
        self._tokens = max(self._tokens, tokens)
        if tokens > self._max_tokens:
            fitting = bisect_right(range(1, len(text)), self._max_tokens, key=total)
            return text[:fitting], True
        self._tail += text
        if len(self._tail) > _RECOUNTED_CHARACTERS:
            head = self._tail.rpartition(" ")[0].rstrip()
            if len(self._tail) - len(head) > 16 * _RECOUNTED_CHARACTERS:
                # The text is in a script without spaces.
                head = self._tail[:-_RECOUNTED_CHARACTERS]
            self._settled_tokens += len(tokenizer.encode_plain(head, after_special=True))
            self._tail = self._tail[len(head) :]
        return text, False

    def _ended_at_a_limit(self) -> bool:
        if self._tokens >= self._max_tokens:
            return True
        if self._tokenizer and self._limit_was_passed:
            # Text can tokenize a little shorter than it was generated; a claim far off is wrong.
            claims = self._claims
            claimed = claims.hit_limit or (claims.answer_tokens or 0) >= self._max_tokens
            return claimed and self._tokens >= int(0.8 * self._max_tokens)
        return self._claims.hit_limit
