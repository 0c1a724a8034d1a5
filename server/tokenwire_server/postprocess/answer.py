"""Decide, token by token, what a caller sees of an answer and where it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenwire_backends import TextStep, Vocabulary
from tokenwire_server.core.stops import StopMatcher
from tokenwire_server.core.types import Delta, Ending, FinishReason, ToolCall, merge
from tokenwire_server.formats.output import OutputFormat
from tokenwire_server.formats.parser import AnswerParser, Piece, Reasoning
from tokenwire_server.postprocess.detokenizer import Detokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class AnswerRules:
    max_tokens: int  # At 0, the first token only shows that the prompt has been computed.
    at_max_tokens: FinishReason = FinishReason.MAX_TOKENS  # It names the limit that applies.
    min_tokens: int = 0
    stop_sequences: tuple[str, ...] = ()
    end_of_turn: str = ""  # A model that has no token for the end of its turn spells this out.
    ending_tokens: Mapping[int, Ending] = field(default_factory=dict)
    keep_special_tokens: bool = False
    constrained: bool = False
    single_call: bool = False  # Calls must then be released whole.
    output_format: OutputFormat = field(default_factory=OutputFormat)


class Answer:
    """What it has released depends only on the tokens fed so far. Feed nothing after an ending."""

    def __init__(self, rules: AnswerRules, vocabulary: Vocabulary, id_seed: str = "") -> None:
        """The ids of tool calls derive from `id_seed`."""
        self._rules, output = rules, rules.output_format
        self._special_ids = vocabulary.special_ids
        self._markers = {token: marker for marker, token in output.marker_ids.items()}
        self._detokenizer = Detokenizer(
            vocabulary, keep_special_tokens=rules.keep_special_tokens, markers=self._markers
        )
        self._parser = AnswerParser(output, id_seed) if output else None
        stops = [*rules.stop_sequences, *filter(None, [rules.end_of_turn])]
        self._stops = StopMatcher(stops)
        self._plain = not (output or stops)
        self._length = self._calls = self._held_tokens = 0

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
        if not rules.max_tokens:
            return Delta([], "", Ending(rules.at_max_tokens))
        self._length += 1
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
        delta = self._release(Delta([token], "", ending), text)
        self._held_tokens += 1
        if delta.reasoning or delta.text or delta.tool_calls:
            delta.reasoning_tokens = self._held_tokens if delta.reasoning else 0
            self._held_tokens = 0
        return delta

    def _release(self, delta: Delta, text: str) -> Delta:
        rules, last = self._rules, delta.ending is not None
        marker = self._markers.get(delta.token_ids[0], "") if text else ""
        pieces: list[Piece] = [text]
        if self._parser:
            is_cut = delta.ending == Ending(rules.at_max_tokens)
            pieces = self._parser.feed(text, last=last, is_cut=is_cut, marker=marker)
        for piece in pieces:
            if isinstance(piece, Reasoning):
                delta.reasoning += piece.text
            elif isinstance(piece, ToolCall):
                delta.tool_calls = (*delta.tool_calls, piece)
                self._calls += bool(piece.name) - piece.withdrawn
                if rules.single_call:
                    delta.ending = Ending(FinishReason.TOOL_CALLS)
                    break
            else:
                released, matched = self._stops.feed(piece, armed=self._length > rules.min_tokens)
                delta.text += released
                if matched in rules.stop_sequences:
                    delta.ending = Ending(FinishReason.STOP_SEQUENCE, matched)
                    return delta
                if matched:
                    delta.ending = Ending(FinishReason.EOS)
                    break
        if delta.ending:
            delta.text += self._stops.finish()
            if delta.ending.reason is FinishReason.EOS and self._calls:
                delta.ending = Ending(FinishReason.TOOL_CALLS)
        return delta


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
