"""Decide, token by token, what a caller sees of an answer and where it ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from tokenwire_backends import Vocabulary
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
