"""Decide, token by token, what a caller sees of an answer and where it ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from tokenwire_backends import TextStep, Vocabulary
from tokenwire_server.stream.detokenizer import Detokenizer
from tokenwire_server.stream.stops import StopMatcher


class FinishReason(Enum):
    EOS = auto()
    STOP_SEQUENCE = auto()
    STOP_TOKEN = auto()
    MAX_TOKENS = auto()
    CONTEXT_FULL = auto()


@dataclass(frozen=True, slots=True)
class Ending:
    reason: FinishReason
    stop_sequence: str = ""


@dataclass(slots=True)
class Delta:
    """Some tokens, with exactly the text that they released."""

    token_ids: list[int]
    text: str
    ending: Ending | None = None
    tokens_without_ids: int = 0  # From a backend that gives only text.

    @property
    def token_count(self) -> int:
        return len(self.token_ids) + self.tokens_without_ids


@dataclass(frozen=True, slots=True, kw_only=True)
class AnswerRules:
    max_tokens: int
    at_max_tokens: FinishReason = FinishReason.MAX_TOKENS  # Which limit `max_tokens` came from.
    min_tokens: int = 0
    stop_sequences: tuple[str, ...] = ()
    ending_tokens: Mapping[int, Ending] = field(default_factory=dict)
    keep_special_tokens: bool = False


class Answer:
    """What it has released depends only on the tokens fed so far. Feed nothing after an ending."""

    def __init__(self, rules: AnswerRules, vocabulary: Vocabulary) -> None:
        self._rules = rules
        self._special_ids = vocabulary.special_ids
        self._detokenizer = Detokenizer(vocabulary, keep_special_tokens=rules.keep_special_tokens)
        self._stops = StopMatcher(rules.stop_sequences)
        self._length = 0

    def feed(self, token: int) -> Delta:
        rules = self._rules
        self._length += 1
        ending = rules.ending_tokens.get(token)
        # A token that ends the answer is a signal, not content. It shows only if it is a special
        # token, which the caller may ask to keep, and then not if a stop sequence spells it.
        silent = ending and (token not in self._special_ids or ending.stop_sequence)
        text = "" if silent else self._detokenizer.feed(token)
        if not ending and self._length >= rules.max_tokens:
            ending = Ending(rules.at_max_tokens)
        if ending:
            text += self._detokenizer.finish()

        text, matched = self._stops.feed(text, armed=self._length > rules.min_tokens)
        if matched:
            ending = Ending(FinishReason.STOP_SEQUENCE, matched)
        elif ending:
            text += self._stops.finish()
        return Delta([token], text, ending)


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
