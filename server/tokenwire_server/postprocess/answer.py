"""Decide, token by token, what a caller sees of an answer and where it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenwire_backends import TextStep, Vocabulary
from tokenwire_server.core.stops import StopMatcher
from tokenwire_server.core.types import Delta, Ending, FinishReason, ToolCall, merge
from tokenwire_server.formats.base import OutputFormat, Parser, Piece, Reasoning
from tokenwire_server.postprocess.detokenizer import Detokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class AnswerRules:
    max_tokens: int
    at_max_tokens: FinishReason = FinishReason.MAX_TOKENS  # It names the limit that applies.
    min_tokens: int = 0
    stop_sequences: tuple[str, ...] = ()
    ending_tokens: Mapping[int, Ending] = field(default_factory=dict)
    keep_special_tokens: bool = False
    constrained: bool = False
    output_format: OutputFormat = field(default_factory=OutputFormat)


class Answer:
    """What it has released depends only on the tokens fed so far. Feed nothing after an ending."""

    def __init__(self, rules: AnswerRules, vocabulary: Vocabulary, id_seed: str = "") -> None:
        """The ids of tool calls derive from `id_seed`."""
        self._rules, output = rules, rules.output_format
        self._special_ids = vocabulary.special_ids
        self._detokenizer = Detokenizer(
            vocabulary,
            keep_special_tokens=rules.keep_special_tokens,
            markers=set(output.marker_ids.values()),
        )
        self._parsers = {each: each.parser(id_seed) for each in output.formats}
        self._stops = StopMatcher(rules.stop_sequences)
        self._plain = not (output.formats or rules.stop_sequences)
        self._length = 0
        self._has_called = False

    def feed_all(self, tokens: Sequence[int]) -> Delta:
        """Feed the tokens up to the answer's ending, and return what they released as one delta."""
        rules, length = self._rules, self._length + len(tokens)
        may_end = length >= rules.max_tokens or not rules.ending_tokens.keys().isdisjoint(tokens)
        if self._plain and not may_end:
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
            self._drop_formats_not_opened_by(token)
        ending = rules.ending_tokens.get(token)
        # A token that ends the answer is a signal, not content. It shows only if it is a special
        # token, which the caller may ask to keep, and then not if a stop sequence spells it or a
        # constraint has no place for it.
        may_show = token in self._special_ids and not rules.constrained
        silent = ending and (ending.stop_sequence or not may_show)
        text = "" if silent else self._detokenizer.feed(token)
        if not ending and self._length >= rules.max_tokens:
            ending = Ending(rules.at_max_tokens)
        if ending:
            text += self._detokenizer.finish()
        return self._release(Delta([token], "", ending), text)

    def _drop_formats_not_opened_by(self, first_token: int) -> None:
        """To the grammar, other tokens that spell a leading marker are the start of the text."""
        output = self._rules.output_format
        for each in output.formats:
            if output.marker_ids.get(each.leading_marker, first_token) != first_token:
                del self._parsers[each]

    def _release(self, delta: Delta, text: str) -> Delta:
        ending, armed = delta.ending, self._length > self._rules.min_tokens
        pieces: list[Piece] = [text]
        for parser in self._parsers.values():
            pieces = _parse(parser, pieces, last=ending is not None)
        for piece in pieces:
            if isinstance(piece, Reasoning):
                delta.reasoning += piece.text
            elif isinstance(piece, ToolCall):
                delta.tool_calls, self._has_called = (*delta.tool_calls, piece), True
            else:
                released, matched = self._stops.feed(piece, armed=armed)
                delta.text += released
                if matched:
                    delta.ending = Ending(FinishReason.STOP_SEQUENCE, matched)
                    return delta
        if ending:
            delta.text += self._stops.finish()
            if ending.reason is FinishReason.EOS and self._has_called:
                delta.ending = Ending(FinishReason.TOOL_CALLS)
        return delta


def _parse(parser: Parser, pieces: list[Piece], *, last: bool) -> list[Piece]:
    parsed: list[Piece] = []
    for piece in pieces:
        parsed += parser.feed(piece, last=False) if isinstance(piece, str) else [piece]
    return parsed + parser.feed("", last=True) if last else parsed


class TextAnswer:
    """The answer of a text backend, which has already held it to `max_tokens`."""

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
