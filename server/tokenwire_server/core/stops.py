"""Find stop sequences in text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Iterable


class StopMatcher:
    """It releases text as soon as it cannot be part of a stop sequence, and never sooner."""

    def __init__(self, sequences: Iterable[str]) -> None:
        self._sequences = sorted(set(sequences))
        self._held = ""

    def feed(self, text: str, *, armed: bool = True) -> tuple[str, str | None]:
        """Return the text that is now safe to send, and the sequence that `text` completed, if any.

        A sequence that completes while the matcher is not `armed` is ordinary text.
        """
        if not self._sequences:
            return text, None
        fresh_from = len(self._held)
        window = self._held + text
        if armed and (match := self._first_match(window, fresh_from)):
            start, sequence = match
            self._held = ""
            return window[:start], sequence
        # The scan ends where the held text will start, so no character is passed over twice.
        safe = next((i for i in range(len(window)) if self._may_grow(window[i:])), len(window))
        self._held = window[safe:]
        return window[:safe], None

    def finish(self) -> str:
        """Return the held text, which can no longer become a stop sequence."""
        held, self._held = self._held, ""
        return held

    def _first_match(self, window: str, fresh_from: int) -> tuple[int, str] | None:
        """Find the match that ends first in fresh text, and on a tie the longest."""
        matches = [
            (start + len(sequence), start, sequence)
            for sequence in self._sequences
            if (start := window.find(sequence, max(0, fresh_from - len(sequence) + 1))) >= 0
        ]
        return min(matches)[1:] if matches else None

    def _may_grow(self, text: str) -> bool:
        """Tell whether `text` is a proper prefix of a sequence. Those sort directly after it."""
        after = bisect_right(self._sequences, text)
        return after < len(self._sequences) and self._sequences[after].startswith(text)
