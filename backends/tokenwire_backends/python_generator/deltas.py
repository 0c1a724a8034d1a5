"""Make clean deltas of whatever a loop yields."""

import operator
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import SupportsIndex

from tokenwire_backends.errors import JobFailed

# A detokenizer's cleanup moves spaces, and ChatGLM's makes punctuation full-width.
_HALF_WIDTH = {ord(mark) + 0xFEE0: mark for mark in string.punctuation}
_REWRITTEN = (
    "the loop rewrote text that was already sent; is it cumulative? "
    "If it cuts off a stop sequence of its own, give that to --stop"
)


@dataclass(frozen=True)
class Yielded:
    """One yield, with what the loop claims about it."""

    text: str
    answer_tokens: int | None = None
    prompt_tokens: int | None = None
    hit_limit: bool = False
    least_tokens: int | None = None  # The answer has this many, whatever the loop counts.


def utf8_length(text: str) -> int:
    return len(text.encode(errors="replace"))


def read_yield(item: object) -> Yielded:
    match item:
        case str():
            return Yielded(item)
        case (str() as text, SupportsIndex() as count):
            return Yielded(text, operator.index(count))
        case {"text": str() as text} if isinstance(item, Mapping):
            if item.get("error_code"):
                raise JobFailed(f"the loop reported error code {item['error_code']}")
            usage = item.get("usage") or {}
            counts = (usage.get(key) for key in ("completion_tokens", "prompt_tokens"))
            answer, prompt = (None if count is None else int(count) for count in counts)
            return Yielded(text, answer, prompt, hit_limit=item.get("finish_reason") == "length")
    shapes = "a string, a (text, count) pair, or a dict with `text`"
    raise JobFailed(f"the loop yielded a {type(item).__name__}; it must yield {shapes}")


class Deltas:
    """The deltas of a loop that already yields only new text."""

    def __init__(self) -> None:
        self._previous: Yielded | None = None
        self._always_rose = True
        self._has_several = False
        self._exceeded_a_piece = False

    def feed(self, item: Yielded) -> str:
        if not item.text or self._is_repeat(item):
            return ""
        count = item.answer_tokens or 0
        if previous := self._previous:
            self._always_rose &= count > (previous.answer_tokens or 0)
            self._has_several = True
        self._exceeded_a_piece |= count > utf8_length(item.text)
        self._previous = item
        return item.text

    def _is_repeat(self, item: Yielded) -> bool:
        """The same text twice is real, unless a running total shows that nothing was added.

        A count that rises may still be that of each piece, until one has more tokens than bytes.
        """
        previous = self._previous
        if not (previous and self._has_several and self._always_rose and self._exceeded_a_piece):
            return False
        return (item.text, item.answer_tokens) == (previous.text, previous.answer_tokens)

    def finish(self) -> str:
        return ""


class CumulativeDeltas:
    """The deltas of a loop that yields all its text so far.

    An ending that the loop may yet rewrite is held back: an unfinished character, a space before
    punctuation, or the start of a stop sequence.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._sent = ""
        self._held = ""
        self._retracted = ""
        self._latest = ""

    def feed(self, item: Yielded) -> str:
        if self._sent and not item.text:  # Such a yield only brings a count or a reason.
            return ""
        text = self._latest = item.text
        before = self._sent + self._held
        if len(text) < len(before) and before.startswith(text):
            self._retracted = before[len(text) :]
        elif text != before:
            self._retracted = ""
        settled = text.rstrip("\ufffd ")
        settled = settled[: len(settled) - self._stop_prefix_length(settled)]
        delta = self._beyond_sent(settled)
        self._held = text[len(settled) :]
        return delta

    def finish(self) -> str:
        """Return the text that was held back.

        If the loop retracted what can only be the start of one stop sequence, that whole sequence
        is appended, so that the answer ends for its true reason.
        """
        if not _letters(self._latest).startswith(_letters(self._sent)):
            raise JobFailed(_REWRITTEN)
        cut = {stop for stop in self._stops if stop.startswith(self._retracted)}
        return self._held + (cut.pop() if self._retracted.strip() and len(cut) == 1 else "")

    def _stop_prefix_length(self, text: str) -> int:
        return max(
            (
                len(text) - start
                for stop in self._stops
                for start in range(max(0, len(text) - len(stop) + 1), len(text))
                if text[start] == stop[0] and stop.startswith(text[start:])
            ),
            default=0,
        )

    def _beyond_sent(self, text: str) -> str:
        if not text.startswith(self._sent):
            self._sent = _respelled(self._sent, text)
        if not text.startswith(self._sent):
            return ""
        delta, self._sent = text[len(self._sent) :], text
        return delta


def _letters(text: str) -> str:
    """Return what no cleanup changes."""
    return "".join(text.split()).translate(_HALF_WIDTH)


def _respelled(sent: str, text: str) -> str:
    """Return the start of `text` that stands for `sent`, or `sent` if `text` is not that far yet.

    Raise `JobFailed` if the two differ by more than a detokenizer's cleanup.
    """
    old, new = _letters(sent), _letters(text)
    if not (new.startswith(old) or old.startswith(new)):
        raise JobFailed(_REWRITTEN)
    if len(new) <= len(old):
        return sent
    ends = [0, *(i for i, character in enumerate(text, 1) if not character.isspace())]
    head = text[: ends[len(old)]]
    trailing_space = sent[len(sent.rstrip()) :]
    return head + trailing_space if text.startswith(trailing_space, len(head)) else head
