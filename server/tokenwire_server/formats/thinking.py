"""Reasoning as a block between two markers at the start of an answer."""

from dataclasses import dataclass, replace
from typing import Self

from tokenwire_server.core.stops import StopMatcher
from tokenwire_server.core.types import Chat
from tokenwire_server.formats.base import Format, Grammar, Piece, Reasoning, TemplateProbe, quoted

_MOST_SPACE_BEFORE = 16


@dataclass(frozen=True)
class ThinkingFormat(Format):
    opener: str
    closer: str
    gap: str = ""  # It stands between the closer and the answer.
    opened: bool = False  # The prompt has begun the block.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer

    @property
    def leading_marker(self) -> str:
        return "" if self.opened else self.opener

    def detect(self, template: TemplateProbe) -> int:
        return 2 if self.closer in template.source else int(self.opener in template.source)

    def for_chat(self, chat: Chat, prompt: str) -> Self | None:
        if chat.continue_final_message and (begun := chat.messages[-1].content.strip()):
            still_open = begun.startswith(self.opener) and self.closer not in begun
            return replace(self, opened=True) if still_open else None
        if (end := prompt.rstrip()).endswith(self.closer):
            return None
        return replace(self, opened=end.endswith(self.opener))

    def parser(self, id_seed: str) -> "ThinkingParser":
        return ThinkingParser(self)

    def constrain(self, grammar: Grammar) -> None:
        """End the block where the text first spells the closer, as the parser does."""
        rules, closer, anything = grammar.rules, quoted(self.closer), "/(?s:.*)/"
        if self.closer in grammar.marker_ids:
            rules["thought"] = f"THOUGHT {grammar.literal(self.closer)}"
            rules["THOUGHT"] = f"{anything} & ~({anything} {closer} {anything})"
        else:
            rules["thought[lazy]"] = f"{anything} {closer}"
        block = f"thought {grammar.literal(self.gap)}"
        if not self.opened:
            block = f"({grammar.literal(self.opener)} {block})?"
        rules["start"] = f"{block} answer"


class ThinkingParser:
    def __init__(self, syntax: ThinkingFormat) -> None:
        self._syntax = syntax
        self._closer = StopMatcher([syntax.closer])
        self._undecided = None if syntax.opened else ""  # This may yet prove to be the opener.
        self._inside = syntax.opened
        self._has_thought = False
        self._gap = ""  # This much of the gap is yet to be skipped.

    def feed(self, text: str, *, last: bool) -> list[Piece]:
        reasoning = ""
        if self._undecided is not None:
            text = self._decide(self._undecided + text, last)
        if self._inside:
            reasoning, closed = self._closer.feed(text)
            text = self._closer.after_match if closed else ""
            if closed:
                self._inside, self._gap = False, self._syntax.gap
            elif last:
                reasoning += self._closer.finish()
            if not self._has_thought:
                reasoning = reasoning.lstrip("\n")
                self._has_thought = bool(reasoning)
        while text and self._gap:
            skip = text[0] == self._gap[0]
            text, self._gap = (text[1:], self._gap[1:]) if skip else (text, "")
        return [Reasoning(reasoning), text]

    def _decide(self, text: str, last: bool) -> str:
        opener, start = self._syntax.opener, text.lstrip()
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
