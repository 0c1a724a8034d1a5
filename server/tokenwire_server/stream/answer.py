"""Decide, token by token, what a caller sees of an answer and where it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenwire_backends import TextStep, Vocabulary
from tokenwire_server.stream.delta import Delta, Ending, FinishReason, merge
from tokenwire_server.stream.detokenizer import Detokenizer
from tokenwire_server.stream.formats import ReasoningFormat, ToolFormat
from tokenwire_server.stream.reasoning import ReasoningSplitter
from tokenwire_server.stream.stops import StopMatcher
from tokenwire_server.stream.tool_calls import ToolCall, ToolCallParser


@dataclass(frozen=True, slots=True, kw_only=True)
class Markup:
    """What to look for in an answer, besides its text."""

    reasoning: ReasoningFormat | None = None
    reasoning_opened: bool = False  # The prompt has begun the block.
    tool_format: ToolFormat | None = None
    tool_names: frozenset[str] = frozenset()
    marker_ids: Mapping[str, int] = field(default_factory=dict)  # Of those that are one token.


@dataclass(frozen=True, slots=True, kw_only=True)
class AnswerRules:
    max_tokens: int
    at_max_tokens: FinishReason = FinishReason.MAX_TOKENS  # Which limit `max_tokens` came from.
    min_tokens: int = 0
    stop_sequences: tuple[str, ...] = ()
    ending_tokens: Mapping[int, Ending] = field(default_factory=dict)
    keep_special_tokens: bool = False
    constrained: bool = False
    markup: Markup = field(default_factory=Markup)


class Answer:
    """What it has released depends only on the tokens fed so far. Feed nothing after an ending."""

    def __init__(self, rules: AnswerRules, vocabulary: Vocabulary, id_seed: str = "") -> None:
        """The ids of tool calls derive from `id_seed`."""
        self._rules, markup = rules, rules.markup
        self._special_ids = vocabulary.special_ids
        self._detokenizer = Detokenizer(
            vocabulary,
            keep_special_tokens=rules.keep_special_tokens,
            markers=set(markup.marker_ids.values()),
        )
        self._reasoning: ReasoningSplitter | None = None
        if markup.reasoning:
            self._reasoning = ReasoningSplitter(markup.reasoning, opened=markup.reasoning_opened)
        self._calls: ToolCallParser | None = None
        if markup.tool_format:
            self._calls = ToolCallParser(markup.tool_format, markup.tool_names, id_seed)
        self._stops = StopMatcher(rules.stop_sequences)
        self._plain = not (markup.reasoning or markup.tool_format or rules.stop_sequences)
        self._length = 0

    def feed_all(self, tokens: Sequence[int]) -> Delta:
        """Feed the tokens up to the answer's ending, and return what they released as one delta."""
        rules, length = self._rules, self._length + len(tokens)
        if (
            self._plain
            and length < rules.max_tokens
            and rules.ending_tokens.keys().isdisjoint(tokens)
        ):
            self._length = length
            return Delta(list(tokens), self._detokenizer.feed_all(tokens))
        deltas = []
        for token in tokens:
            deltas.append(delta := self.feed(token))
            if delta.ending:
                break
        return delta if len(deltas) == 1 else merge(deltas)

    def feed(self, token: int) -> Delta:
        rules = self._rules
        self._length += 1
        if self._length == 1 and rules.constrained:
            self._expect_thinking_only_after(token)
        ending = rules.ending_tokens.get(token)
        # A token that ends the answer is a signal, not content. It shows only if it is a special
        # token, which the caller may ask to keep, and then not if a stop sequence spells it or a
        # constraint has no place for it.
        silent = ending and (
            token not in self._special_ids or ending.stop_sequence or rules.constrained
        )
        text = "" if silent else self._detokenizer.feed(token)
        if not ending and self._length >= rules.max_tokens:
            ending = Ending(rules.at_max_tokens)
        if ending:
            text += self._detokenizer.finish()
        return self._release(Delta([token], "", ending), text)

    def _expect_thinking_only_after(self, first_token: int) -> None:
        """To the grammar, other tokens that spell the opener are the start of the answer."""
        markup = self._rules.markup
        if markup.reasoning and not markup.reasoning_opened:
            opener = markup.marker_ids.get(markup.reasoning.opener, first_token)
            self._reasoning = self._reasoning if first_token == opener else None

    def _release(self, delta: Delta, text: str) -> Delta:
        ending, armed = delta.ending, self._length > self._rules.min_tokens
        if self._reasoning:
            delta.reasoning, text = self._reasoning.feed(text, last=ending is not None)
        for piece in self._calls.feed(text, last=ending is not None) if self._calls else (text,):
            if isinstance(piece, ToolCall):
                delta.tool_calls = (*delta.tool_calls, piece)
                continue
            released, matched = self._stops.feed(piece, armed=armed)
            delta.text += released
            if matched:
                delta.ending = Ending(FinishReason.STOP_SEQUENCE, matched)
                return delta
        if ending:
            delta.text += self._stops.finish()
            if ending.reason is FinishReason.EOS and self._calls and self._calls.count:
                delta.ending = Ending(FinishReason.TOOL_CALLS)
        return delta


class TextAnswer:
    """`Answer` for a backend that gives text, and has already held it to `max_tokens`."""

    def __init__(self, rules: AnswerRules) -> None:
        self._rules = rules
        self._stops = StopMatcher(rules.stop_sequences)
        self._length = 0

    def feed(self, step: TextStep) -> Delta:
        rules = self._rules
        gained, self._length = step.answer_tokens - self._length, step.answer_tokens
        armed = not 0 < self._length <= rules.min_tokens
        text, matched = self._stops.feed(step.text, armed=armed)
        if matched:
            return Delta([], text, Ending(FinishReason.STOP_SEQUENCE, matched), gained)
        if not step.last:
            return Delta([], text, None, gained)
        if self._length >= rules.max_tokens:
            reason = rules.at_max_tokens
        else:
            reason = FinishReason.MAX_TOKENS if step.cut_short else FinishReason.EOS
        return Delta([], text + self._stops.finish(), Ending(reason), gained)
