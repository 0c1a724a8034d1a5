"""What some tokens of an answer come to."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tokenwire_backends import Score
from tokenwire_server.stream.tool_calls import ToolCall


class FinishReason(Enum):
    EOS = auto()
    STOP_SEQUENCE = auto()
    STOP_TOKEN = auto()
    MAX_TOKENS = auto()
    CONTEXT_FULL = auto()
    TOOL_CALLS = auto()


@dataclass(frozen=True, slots=True)
class Ending:
    reason: FinishReason
    stop_sequence: str = ""


@dataclass(slots=True)
class Delta:
    """Some tokens of one choice, with exactly what they released."""

    token_ids: list[int]
    text: str
    ending: Ending | None = None
    tokens_without_ids: int = 0  # From a backend that gives only text.
    choice: int = 0
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    scores: Sequence[Score] = ()
    prompt_scores: Sequence[Score] = ()

    @property
    def token_count(self) -> int:
        return len(self.token_ids) + self.tokens_without_ids


def merge(deltas: Sequence[Delta]) -> Delta:
    return Delta(
        token_ids=[token for delta in deltas for token in delta.token_ids],
        text="".join(delta.text for delta in deltas),
        ending=deltas[-1].ending,
        tokens_without_ids=sum(delta.tokens_without_ids for delta in deltas),
        choice=deltas[0].choice,
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=[call for delta in deltas for call in delta.tool_calls],
        scores=[score for delta in deltas for score in delta.scores],
        prompt_scores=[score for delta in deltas for score in delta.prompt_scores],
    )
