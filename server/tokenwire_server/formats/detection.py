"""Tell from a chat template which formats its model writes."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from tokenwire_server.core.types import ToolCall
from tokenwire_server.formats.calls import CallFormat
from tokenwire_server.formats.output import OutputFormat
from tokenwire_server.formats.parser import AnswerParser
from tokenwire_server.formats.reader import loosely
from tokenwire_server.formats.thinking import ThinkingFormat
from tokenwire_server.schemas.outline import Outline

F = TypeVar("F", CallFormat, ThinkingFormat)

# How a template renders a chat with this call shows the model's format for calls.
TRIAL_NAME, TRIAL_ARGUMENTS = "look_up", {"word": "quince"}


@dataclass(frozen=True)
class TemplateProbe:
    source: str
    hash: str
    trials: str  # This is the trial chat in each form that the template takes.


def choose(formats: Mapping[str, F], name: str, evidence: Callable[[F], int]) -> str:
    """Resolve "auto" to the first format with the strongest evidence, or to "none"."""
    if name != "auto":
        return name
    scores = {"none": 0} | {name: evidence(each) for name, each in formats.items()}
    return max(scores, key=scores.__getitem__)


def thinking_evidence(syntax: ThinkingFormat, template: TemplateProbe) -> int:
    def shows(text: str) -> bool:
        return text.strip() in template.source or text.strip() in template.trials

    if syntax.text_closers:
        # Its closer may be another family's end of a turn, so that alone shows nothing.
        has_block = shows(syntax.opener) and shows(syntax.closer)
        return 3 + any(map(shows, syntax.text_openers)) if has_block else 0
    return 2 if shows(syntax.closer) else int(shows(syntax.opener))


def call_evidence(syntax: CallFormat, template: TemplateProbe) -> int:
    """Formats that differ only in whitespace are told apart by writing the same call."""
    if shows_call(syntax, template.trials):
        return 2 + (_written_call(syntax) in template.trials)
    return any(sign in template.hash + template.source + template.trials for sign in syntax.signs)


def shows_call(syntax: CallFormat, rendered: str) -> bool:
    """Tell whether the format's parser gets back the trial call from what a template wrote."""
    start = ("" if syntax.bare else syntax.opener) + syntax.before + "[" * syntax.listed
    heads = "|".join(loosely(head.replace("$name", TRIAL_NAME)) for head in syntax.heads)
    if syntax.bare and syntax.is_json:  # Its other heads are those of many formats.
        heads = loosely(syntax.head.replace("$name", TRIAL_NAME))
    if not (found := re.search(rf"{loosely(start)}\s*(?:{heads})", rendered)):
        return False
    output = OutputFormat(calls=syntax, tools={TRIAL_NAME: Outline()})
    pieces = AnswerParser(output, "").feed(rendered[found.start() :], last=True)
    call = next((piece for piece in pieces if isinstance(piece, ToolCall)), None)
    return bool(call and json.loads(call.arguments) == TRIAL_ARGUMENTS)


def _written_call(syntax: CallFormat) -> str:
    return syntax.write([{"name": TRIAL_NAME, "arguments": TRIAL_ARGUMENTS}])
