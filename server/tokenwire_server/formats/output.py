"""What one answer may hold besides its text."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tokenwire_server.formats.calls import CallFormat
from tokenwire_server.formats.thinking import ThinkingFormat
from tokenwire_server.schemas.outline import Outline

# A vocabulary may have each text of these forms as one token.
_MARKER = re.compile(r"<[^<>$]+>|\[/?[A-Z_]+]")
_MARKER_IN_TAG = re.compile("\uff5cDSML\uff5c")


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    thinking: ThinkingFormat | None = None
    calls: CallFormat | None = None
    tools: Mapping[str, Outline] = field(default_factory=dict)  # These may be called.
    marker_ids: Mapping[str, int] = field(default_factory=dict)  # Only one-token markers have one.
    end_of_turn: int | str | None = None  # This token or text ends it, besides the model's own.
    max_reasoning_tokens: int | None = None
    verbatim: bool = False  # A constraint decides the text, so nothing in it is a marker.
    trims_newlines: bool = True  # Those before a closer of reasoning or a call are dropped.
    calls_in_thinking: bool = True  # A call that ends the answer counts inside the thinking too.
    stream_from: float = math.inf  # A call streams once its arguments have this many characters.

    def __bool__(self) -> bool:
        return bool(self.thinking or self.calls)


def markers(formats: Iterable[ThinkingFormat | CallFormat | None]) -> set[str]:
    literals = " ".join(text for each in formats if each for text in each.literals)
    return {*_MARKER.findall(literals), *_MARKER_IN_TAG.findall(literals)}
