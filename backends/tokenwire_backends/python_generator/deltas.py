"""Make clean deltas of whatever a loop yields."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import SupportsIndex

from tokenwire_backends.errors import JobFailed

# Detokenizer cleanup changes a few characters at the end. A longer change means a different text.
_MAX_REWRITE = 16


@dataclass(frozen=True)
class Yielded:
    """One yield, with what the loop claims about it."""

    text: str
    answer_tokens: int | None = None
    prompt_tokens: int | None = None
    hit_limit: bool = False
    least_tokens: int | None = None  # The answer has this many, whatever the loop counts.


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

    def feed(self, item: Yielded) -> str:
        previous, self._previous = self._previous, item
        # The same text twice is real, unless the loop's own count shows that nothing was added.
        repeated = (
            previous is not None
            and item.answer_tokens is not None
            and (item.text, item.answer_tokens) == (previous.text, previous.answer_tokens)
        )
        return "" if repeated else item.text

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

    def feed(self, item: Yielded) -> str:
        text = item.text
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


def _respelled(sent: str, text: str) -> str:
    """Return the start of `text` that stands for `sent`, or `sent` if `text` is not that far yet.

    Detokenizer cleanup moves spaces and swaps punctuation, so the two are aligned by their other
    characters.
    """
    old, new = "".join(sent.split()), "".join(text.split())
    common = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), None)
    if common is not None and (not common or len(old) - common > _MAX_REWRITE):
        raise JobFailed("the loop rewrote text that was already sent; is it cumulative?")
    if len(new) <= len(old):
        return sent
    ends = [0, *(i for i, character in enumerate(text, 1) if not character.isspace())]
    head = text[: ends[len(old)]]
    trailing_space = sent[len(sent.rstrip()) :]
    return head + trailing_space if text.startswith(trailing_space, len(head)) else head
