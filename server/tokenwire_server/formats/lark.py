"""Build a grammar in llguidance's Lark.

Its lexer is greedy and never backtracks. So free text and the literal that ends it are one
terminal, and no alternative of a rule may be a prefix of another by more than a character.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from tokenwire_server.core import limits
from tokenwire_server.core.workers import raise_if_cancelled

ANYTHING = "/(?s:.*)/"
SPACE = r"/[ \n]{1,2}/?"  # A little of it may stand around a block.
GAP = "\0"  # In a literal, this stands for whitespace that the model may write.
# Whitespace is bounded, since a model that cannot write what it wants could go on in it for ever.
_WHITESPACE = r"/[ \t]{0,8}((\r?\n){1,2}[ \t]{0,64})?/"


class Lark:
    def __init__(
        self, marker_ids: Mapping[str, int], field: str, cache_partition: str = ""
    ) -> None:
        """A marker that is one token goes by its id, as a special token must.

        A grammar that grows too large is blamed on `field`.
        """
        self.marker_ids, self._field = marker_ids, field
        self.cache_partition = cache_partition
        self._marker = re.compile(f"({'|'.join(map(re.escape, marker_ids)) or '(?!)'})")
        self._definitions: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._undefined: list[tuple[str, Callable[[], str]]] = []
        self._length = 0

    def source(self, start: str) -> str:
        while self._undefined:
            name, body = self._undefined.pop()
            self.define(name, body())
        # The first line is how vLLM tells Lark from GBNF.
        return f"%llguidance {{}}\nstart: {start}\n" + "".join(self._definitions.values())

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

    def later(self, body: Callable[[], str]) -> str:
        """Name a rule whose body is made at the end, so that a deep schema needs no deep stack."""
        self._undefined.append((name := self.reserve(), body))
        return name

    def define(self, name: str, body: str, options: str = "") -> None:
        raise_if_cancelled()
        self._length += len(body)
        limits.check_count(
            self._field, self._length, limits.GRAMMAR_CHARACTERS, "characters of grammar"
        )
        self._definitions[name] = f"{name}{options}: {body}\n"

    def one_of(self, alternatives: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(each or '""' for each in alternatives)))

    def literal(self, text: str) -> str:
        ids, parts = self.marker_ids, filter(None, self._marker.split(text))
        return " ".join(
            f"<[{ids[part]}]>" if part in ids else self._spelled(part) for part in parts
        )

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

    def up_to(self, terminals: Sequence[str], closer: str) -> str:
        """Return an expression for a text that is one of these, and then its first closer."""
        text = self.terminal(" | ".join(terminals))
        # To keep the closer out of a text of limited length would cost too many lexer steps.
        spelled = self.rule(self.terminal(f"{text} {quoted(closer)}"), "[lazy]")
        if self._marker.search(closer):
            return self.one_of([spelled, self.followed_by(text, closer)])
        return spelled

    def _spelled(self, text: str) -> str:
        if GAP not in text:
            return quoted(text)
        pieces, gap = re.split(f"{GAP}+", text), f" {self.terminal(_WHITESPACE)} "
        return self.terminal(gap.join(piece and quoted(piece) for piece in pieces))

    def _named(self, kind: str, body: str, options: str) -> str:
        if (key := f"{kind}{options} {body}") not in self._names:
            self._names[key] = f"{kind}{len(self._definitions)}"
            self.define(self._names[key], body, options)
        return self._names[key]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
