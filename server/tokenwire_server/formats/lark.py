"""Build a grammar in llguidance's Lark.

Its lexer is greedy and never backtracks. So free text and the literal that ends it are one
terminal, and no alternative of a rule may be a prefix of another by more than a character.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenwire_server.core import limits

ANYTHING = "/(?s:.*)/"


class Lark:
    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """A marker that is one token goes by its id, as a special token must."""
        self.marker_ids = marker_ids
        self._marker = re.compile(f"({'|'.join(map(re.escape, marker_ids)) or '(?!)'})")
        self._definitions: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._length = 0

    def source(self, start: str) -> str:
        definitions = {"start": start, **self._definitions}.items()
        # The first line is how vLLM tells Lark from GBNF.
        return "%llguidance {}\n" + "".join(f"{name}: {body}\n" for name, body in definitions)

    def rule(self, body: str, options: str = "") -> str:
        """Return the name of a rule with this body."""
        return self._named("rule", body, options)

    def terminal(self, body: str) -> str:
        return self._named("TEXT", body, "")

    def reserve(self) -> str:
        """Name a rule that `define` will give a body, which may then refer to it."""
        name = f"rule{len(self._definitions)}"
        self._definitions[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        """Each argument's rule repeats its definitions, so rules can far outgrow their schemas."""
        self._length += len(body)
        limits.check_count(
            "chat.tools", self._length, limits.GRAMMAR_CHARACTERS, "characters of grammar"
        )
        self._definitions[name] = body

    def one_of(self, alternatives: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(each or '""' for each in alternatives)))

    def literal(self, text: str) -> str:
        ids, parts = self.marker_ids, filter(None, self._marker.split(text))
        return " ".join(f"<[{ids[part]}]>" if part in ids else quoted(part) for part in parts)

    def text_without(self, *texts: str) -> str:
        """Return a terminal for any text that holds none of these."""
        if not (held := " | ".join(quoted(text) for text in texts if text)):
            return self.terminal(ANYTHING)
        return self.terminal(f"{ANYTHING} & ~({ANYTHING} ({held}) {ANYTHING})")

    def followed_by(self, terminal: str, text: str) -> str:
        """Return an expression for free text and then a literal, which it must not hold."""
        spelled = self._marker.split(text)[0]
        lexeme = self.terminal(f"({terminal}) {quoted(spelled)}") if spelled else terminal
        return f"{lexeme} {self.literal(text.removeprefix(spelled))}"

    def up_to(self, conditions: Sequence[str], closer: str) -> str:
        """Return an expression for a text that meets some terminals, and then its first closer."""
        if self._marker.search(closer):
            text = self.terminal(" & ".join([self.text_without(closer.strip()), *conditions]))
            return self.followed_by(text, closer)
        # To keep a spelled closer out of a text of limited length costs too many lexer steps.
        text = self.terminal(" & ".join(conditions) or ANYTHING)
        return self.rule(self.terminal(f"{text} {quoted(closer)}"), "[lazy]")

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(json_value(schema, space=" "))

    def _named(self, kind: str, body: str, options: str) -> str:
        if (key := f"{kind}{options} {body}") not in self._names:
            self._names[key] = f"{kind}{len(self._definitions)}"
            self.define(self._names[key] + options, body)
        return self._names[key]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_value(schema: Mapping[str, Any], space: str) -> str:
    """Allow no free whitespace, in which a model can go on for ever."""
    layout = {
        "whitespace_flexible": False,
        "item_separator": f",{space}",
        "key_separator": f":{space}",
        # With \u, an extra key could spell a declared one and escape its schema.
        "json_allowed_escapes": 'nrbtf\\"',
    }
    return f"%json {json.dumps({**schema, 'x-guidance': layout}, ensure_ascii=False)}"
