"""Split a thinking block off the start of an answer."""

from tokenwire_server.stream.formats import ReasoningFormat
from tokenwire_server.stream.stops import StopMatcher

_MOST_SPACE_BEFORE = 16


class ReasoningSplitter:
    def __init__(self, markers: ReasoningFormat, *, opened: bool) -> None:
        """`opened` tells that the prompt has begun the block."""
        self._markers = markers
        self._closer = StopMatcher([markers.closer])
        self._undecided = "" if not opened else None  # Text that may yet prove to be the opener.
        self._inside = opened
        self._has_thought = False
        self._gap = ""  # What is left of it to skip.

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the rest that `text` released."""
        reasoning = ""
        if self._undecided is not None:
            text = self._decide(self._undecided + text, last)
        if self._inside:
            reasoning, closed = self._closer.feed(text)
            text = self._closer.after_match if closed else ""
            if closed:
                self._inside, self._gap = False, self._markers.gap
            elif last:
                reasoning += self._closer.finish()
            if not self._has_thought:
                reasoning = reasoning.lstrip("\n")
                self._has_thought = bool(reasoning)
        while text and self._gap:
            skip = text[0] == self._gap[0]
            text, self._gap = (text[1:], self._gap[1:]) if skip else (text, "")
        return reasoning, text

    def _decide(self, text: str, last: bool) -> str:
        opener, start = self._markers.opener, text.lstrip()
        self._undecided = None
        if len(text) - len(start) > _MOST_SPACE_BEFORE:
            return text
        if start.startswith(opener):
            self._inside = True
            return start.removeprefix(opener)
        if opener.startswith(start) and not last:
            self._undecided = text
            return ""
        return text
