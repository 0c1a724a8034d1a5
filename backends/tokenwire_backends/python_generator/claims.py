"""Decide how far to believe the count that a loop yields beside its text.

Loops yield the answer's tokens, the prompt's, or both together, and some change over at their last
yield. All of these rise as the answer does, if they rise at all. Others yield each piece's own
count, which is no total.
"""

from dataclasses import replace

from tokenwire_backends.python_generator.deltas import Yielded, utf8_length

# A token has at least one byte, but a few may be special ones that the text leaves out.
_UNSEEN_TOKENS = 4


class Claims:
    def __init__(self, *, cumulative: bool) -> None:
        self._cumulative = cumulative
        self._bytes = 0
        self._first: int | None = None
        self._highest = 0
        self._has_moved = False
        self._beside_answer = 0  # This much of each count is not the answer's.

    def checked(self, item: Yielded, *, adds_text: bool) -> Yielded:
        """Return the yield with a count that can be the answer's, or with none."""
        self._bytes = utf8_length(item.text) + self._bytes * (not self._cumulative)
        if (count := item.answer_tokens) is None:
            return item
        if self._first is None:
            self._first = count
            if count > self._bytes + _UNSEEN_TOKENS:
                self._beside_answer = count - bool(self._bytes)
        elif count != self._first:
            self._has_moved = True
        elif adds_text and not self._has_moved:
            self._beside_answer = count
        own = count - self._beside_answer
        is_stuck = self._beside_answer and not self._has_moved
        lags, self._highest = adds_text and count <= self._highest, max(self._highest, count)
        if is_stuck or lags or not 0 <= own <= self._bytes + _UNSEEN_TOKENS:
            return replace(item, answer_tokens=None)
        # Even a small first count may be a short prompt's, so only the rise since then is certain.
        return replace(item, answer_tokens=own, least_tokens=min(own, count - self._first + 1))
