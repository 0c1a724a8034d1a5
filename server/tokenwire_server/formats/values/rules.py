"""The rules for the values of one schema."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeGuard

from tokenwire_server.formats.lark import GAP, Lark, quoted
from tokenwire_server.formats.values import numbers
from tokenwire_server.formats.values.collections import Counts, Punctuation, in_any_order, in_order
from tokenwire_server.formats.values.strings import Spelling
from tokenwire_server.schemas.graph import (
    Array,
    Branch,
    Constants,
    Number,
    Object,
    Scalar,
    String,
    Union,
)
from tokenwire_server.schemas.patterns import Patterns

# A key that needs no quotes. The reader of arguments takes the same.
BARE_KEY = r"""[^\s:={}(),"'<](?:[^\n:={}(),"'<]*[^\s:={}(),"'<])?"""


@dataclass(frozen=True)
class Notation:
    quotes: tuple[str, ...]
    escapes: bool  # A backslash in a string begins an escape. If not, keys need no quotes.
    python: bool = False  # Python's constants and escapes are allowed beside JSON's.
    sorts_keys: bool = False


JSON = Notation(('"',), escapes=True)
PYTHON = Notation(('"', "'"), escapes=True, python=True)


def _is_number(value: Scalar) -> TypeGuard[float]:
    return type(value) in (int, float)


class ValueRules:
    def __init__(self, lark: Lark, notation: Notation) -> None:
        self._lark, self._notation, self._regexes = lark, notation, Patterns()
        self._names: dict[tuple[Branch, ...], str] = {}
        self._raw = Spelling(cache_partition=lark.cache_partition)
        self._spellings = [
            Spelling(quote, notation.python, lark.cache_partition) for quote in notation.quotes
        ]

    def of(self, values: Union) -> str:
        """Return the name of a rule for these values."""
        if (key := tuple(values.branches)) not in self._names:
            body = partial(self.any_of, values.branches)
            is_nested = any(isinstance(each, Array | Object) for each in values.branches)
            self._names[key] = self._lark.later(body) if is_nested else self._lark.rule(body())
        return self._names[key]

    def any_of(self, branches: Sequence[Branch]) -> str:
        """Return an expression for the branches. Their scalars are one terminal where possible."""
        lark, notation = self._lark, self._notation
        terminals, rules = self.words_and_numbers(branches)
        if notation.escapes:
            terminals += self._quoted_strings(branches)
        else:
            rules += self._delimited_strings(branches)
        rules += (self._array(each) for each in branches if isinstance(each, Array))
        rules += (self._object(each) for each in branches if isinstance(each, Object))
        return " | ".join([lark.terminal(" | ".join(terminals)), *rules] if terminals else rules)

    def words_and_numbers(self, branches: Sequence[Branch]) -> tuple[list[str], list[str]]:
        """Return terminals for the scalars that are not strings, and rules where none will do."""
        ranges = [each for each in branches if isinstance(each, Number)]
        constants = [value for b in branches if isinstance(b, Constants) for value in b.values]
        listed = [numbers.constant(each) for each in constants if _is_number(each)]
        # The sign of a multiple is a lexeme of its own, which any other number's would swallow.
        rules = [rule for each in ranges if not listed and (rule := numbers.multiples(each))]
        rules = list(map(self._lark.rule, rules)) if len(rules) == len(ranges) else []
        terminals = [] if rules else [numbers.terminal(self._lark, each) for each in ranges]
        for word in (each for each in constants if isinstance(each, bool | None)):
            listed += [json.dumps(word), *[repr(word)] * self._notation.python]
        return terminals + ([f"/{'|'.join(listed)}/"] if listed else []), rules

    def strings(self, branches: Sequence[Branch], spelling: Spelling | None = None) -> list[str]:
        """Return terminals for what may stand inside the strings, by default with no escapes."""
        spelling = spelling or self._raw
        constants = (value for b in branches if isinstance(b, Constants) for value in b.values)
        texts = [each for each in constants if isinstance(each, str)]
        free = (spelling.conditions(b, self._regexes) for b in branches if isinstance(b, String))
        terminals = [self._lark.terminal(" & ".join(conditions)) for conditions in free]
        return terminals + ([spelling.constants(texts)] if texts else [])

    def members(
        self, node: Object, member: Callable[[Branch, Union], str], marks: Punctuation
    ) -> str:
        """Return an expression for an object's members and its closer.

        `member` gives one for some keys and their values.
        """
        rules = {key: member(Constants([key]), each) for key, each in node.properties.items()}
        keys = sorted(node.required, key=str.lower) if self._notation.sorts_keys else node.required
        required = [rules.pop(key) for key in keys]
        others = [member(*pair) for pair in node.others]
        counts = Counts(node.min_properties, node.max_properties)
        return in_any_order(self._lark, required, list(rules.values()), others, counts, marks)

    def bare_object(self, node: Object, brackets: str, colon: str) -> str:
        """Return an expression for an object whose keys have quotes only if they need them."""
        lark = self._lark

        def member(keys: Branch, values: Union) -> str:
            if isinstance(keys, Constants) and not re.fullmatch(BARE_KEY, str(keys.values[0])):
                key = lark.rule(self.any_of([keys]))
            else:
                bare = [f"/{BARE_KEY}/"] if isinstance(keys, String) else []
                key = lark.terminal(" & ".join([*self.strings([keys]), *bare]))
            return f"{key} {self._spaced(colon)} {self.of(values)}"

        opener, marks = self._brackets(brackets)
        return f"{opener} {self.members(node, member, marks)}"

    def _object(self, node: Object) -> str:
        if not self._notation.escapes:
            return self.bare_object(node, "{}", ":")

        def member(keys: Branch, values: Union) -> str:
            return f"{self.any_of([keys])} {self._spaced(':')} {self.of(values)}"

        opener, marks = self._brackets("{}")
        return f"{opener} {self.members(node, member, marks)}"

    def _array(self, node: Array) -> str:
        lark, counts = self._lark, Counts(node.min_items, node.max_items)
        opener, marks = self._brackets("[]")
        if node.distinct_items is not None:
            items = list(map(self.of, node.distinct_items))
            return f"{opener} {in_any_order(lark, (), items, (), counts, marks)}"
        first = list(map(self.of, node.prefix[: node.max_items]))
        has_rest = node.max_items is None or node.max_items > len(first)
        rest = self.of(node.rest) if has_rest else ""
        return f"{opener} {in_order(lark, first, rest, counts, marks)}"

    def _quoted_strings(self, branches: Sequence[Branch]) -> Iterator[str]:
        for spelling in self._spellings:
            if inside := " | ".join(self.strings(branches, spelling)):
                yield f"{quoted(spelling.quote)} ({inside}) {quoted(spelling.quote)}"

    def _delimited_strings(self, branches: Sequence[Branch]) -> Iterator[str]:
        for quote in self._notation.quotes:
            if inside := self.strings(branches):
                yield f"{self._lark.literal(quote)} {self._lark.up_to(inside, quote)}"

    def _brackets(self, brackets: str) -> tuple[str, Punctuation]:
        opener, closer = map(self._lark.literal, (brackets[0] + GAP, GAP + brackets[1]))
        return opener, Punctuation(self._spaced(","), closer)

    def _spaced(self, mark: str) -> str:
        return self._lark.literal(GAP + mark + GAP)
