"""Run the parser of answers on a text, and join what it releases as a client would."""

import json
from typing import NamedTuple

from tokenwire_server.core.types import ToolCall
from tokenwire_server.formats.output import OutputFormat
from tokenwire_server.formats.parser import AnswerParser, Reasoning
from tokenwire_server.formats.registry import TOOL_FORMATS
from tokenwire_server.schemas.outline import Outline


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: list  # Each is a name and its arguments as text.

    @property
    def values(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def output_format(calls=None, thinking=None, tools=None, **options):
    schemas = tools or {"f": {}, "g": {}}
    types = {name: Outline.of("tools", schema) for name, schema in schemas.items()}
    return OutputFormat(calls=TOOL_FORMATS.get(calls), thinking=thinking, tools=types, **options)


def cuts(text):
    """Give the text whole, one character at a time, and cut in two at every place."""
    yield [text]
    yield list(text)
    yield from ([text[:place], text[place:]] for place in range(len(text)))


def pieces_of(output, parts):
    parser = AnswerParser(output, "seed")
    pieces = [piece for part in parts for piece in parser.feed(part, last=False)]
    return pieces + parser.feed("", last=True)


def parse(output, parts):
    pieces, calls = pieces_of(output, parts), []
    for delta in (piece for piece in pieces if isinstance(piece, ToolCall)):
        if delta.index == len(calls):
            assert delta.name
            assert delta.id not in ["", *(call[0].id for call in calls)]
            calls.append([delta])
        else:
            assert (delta.name, delta.id, calls[delta.index][-1].withdrawn) == ("", "", False)
            calls[delta.index].append(delta)
    return Parsed(
        "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)),
        "".join(piece for piece in pieces if isinstance(piece, str)),
        [(c[0].name, "".join(d.arguments for d in c)) for c in calls if not c[-1].withdrawn],
    )
