"""Turn regexes that have lookaheads into a DFA, and a DFA into regexes that have none.

A state is a Boolean formula over what the rest of the text must match, as in Brzozowski's
derivatives. A lookahead is then a conjunction, and a negative one a negation.
"""

import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

from tokenwire_server.schemas.regex_syntax import (
    ANYTHING,
    WORD,
    Characters,
    Group,
    Node,
    Ranges,
    Repeat,
    Special,
    walk,
    write_class,
)

# A formula is ("char", symbols, next node), ("end",), ("not", formula), or ("or" | "and", a set).
_Formula: TypeAlias = tuple[Any, ...]
Matches: TypeAlias = frozenset[int]  # These are the indices of the regexes that match a text.

_TRUE: _Formula = ("and", frozenset())
_FALSE: _Formula = ("or", frozenset())
_END: _Formula = ("end",)
_MAX_STATES = 400
_MAX_REGEX_CHARACTERS = 4096
_MAX_REGEX_DEPTH = 64  # Rust's parser allows 250 levels, and each of our groups takes three.


class Inexpressible(Exception):
    """The regex is not regular, uses what is not modelled here, or takes too much work."""


class Automaton:
    """An automaton that searches for several regexes at once. `spend` is told of its work."""

    def __init__(self, regexes: Sequence[Group], spend: Callable[[int], None]) -> None:
        self._spend = spend
        self._find_symbols(regexes)
        self._nodes: list[tuple[Any, ...]] = [("match",)]
        self._closures: dict[tuple[int, bool | None], _Formula] = {}
        skip = Repeat(ANYTHING, 0, None, "*")
        starts = [self._compile(skip, self._compile(regex, 0)) for regex in regexes]
        self._start = tuple(self._close(node, None, ()) for node in starts)

    def run(self, text: str) -> Matches:
        state = self._start
        for character in text:
            symbol = self._symbol_at[bisect_right(self._cuts, ord(character)) - 1]
            state = tuple(self._derive(formula, symbol) for formula in state)
        return _matches(state)

    def determinize(self) -> "Dfa":
        states, numbers, moves = [self._start], {self._start: 0}, []
        for state in states:
            row = []
            for symbol in range(len(self._symbols)):
                after = tuple(self._derive(formula, symbol) for formula in state)
                if after not in numbers:
                    numbers[after] = len(states)
                    states.append(after)
                row.append(numbers[after])
            moves.append(row)
            if len(states) > _MAX_STATES:
                raise Inexpressible
        return Dfa(self._symbols, moves, list(map(_matches, states)), self._spend)

    def _find_symbols(self, regexes: Sequence[Group]) -> None:
        """A symbol stands for all the characters that no regex tells apart."""
        nodes = [node for regex in regexes for node in walk(regex)]
        sets = {ANYTHING.ranges, WORD} | {n.ranges for n in nodes if isinstance(n, Characters)}
        known = [ranges for ranges in sets if ranges is not None]
        if len(known) < len(sets):
            raise Inexpressible
        edges = {edge for ranges in known for low, high in ranges for edge in (low, high + 1)}
        self._cuts = sorted(edges | {0, sys.maxunicode + 1})
        self._spend(len(nodes) + len(edges) * sum(map(len, known)) // 8)
        numbers: dict[frozenset[Ranges], int] = {}
        self._symbols: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._symbols_of: dict[Ranges | None, int] = defaultdict(int)  # It has a bit for each.
        self._symbol_at = []
        for cut, next_cut in pairwise(self._cuts):
            holders = frozenset(r for r in known if any(low <= cut <= high for low, high in r))
            self._symbol_at.append(symbol := numbers.setdefault(holders, len(numbers)))
            self._symbols[symbol].append((cut, next_cut - 1))
            for ranges in holders:
                self._symbols_of[ranges] |= 1 << symbol

    def _add(self, *node: Any) -> int:
        self._spend(1)
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _compile(self, node: Node, then: int) -> int:
        """Return the node of an NFA that matches `node` and goes on to `then`."""
        if isinstance(node, Characters):
            return self._add("char", self._symbols_of[node.ranges], then)
        if isinstance(node, Special):
            if node.text not in ("^", "$", r"\b", r"\B"):
                raise Inexpressible
            return self._add(node.text, then)
        if isinstance(node, Repeat):
            start = then
            if node.most is None:
                start = self._add()
                self._nodes[start] = ("or", then, self._compile(node.item, start))
            for _ in range((node.most or 0) - node.least):
                start = self._add("or", then, self._compile(node.item, start))
            for _ in range(node.least):
                start = self._compile(node.item, start)
            return start
        looks_ahead = node.opener in ("(?=", "(?!")
        if not (looks_ahead or node.opener in ("", "(", "(?:") or node.opener.endswith(">")):
            raise Inexpressible
        starts = []
        for branch in node.branches:
            start = 0 if looks_ahead else then
            for item in reversed(branch):
                start = self._compile(item, start)
            starts.append(start)
        body = self._add("or", *starts)
        if not looks_ahead:
            return body
        return self._add("and", body if node.opener == "(?=" else self._add("not", body), then)

    def _close(self, index: int, after_word: bool | None, path: tuple[int, ...]) -> _Formula:
        """Follow the empty moves. `after_word` is `None` at the start of the text."""
        self._spend(1)
        kind, *targets = node = self._nodes[index]
        if kind == "char":
            return node
        if kind == "match":
            return _TRUE
        if index in path or (kind == "^" and after_word is not None):
            return _FALSE
        formulas = [self._close(target, after_word, (*path, index)) for target in targets]
        if kind == "not":
            return _not(formulas[0])
        if kind == "$":
            formulas.append(_END)
        elif kind in (r"\b", r"\B"):
            word = ("char", self._symbols_of[WORD], 0)
            formulas.append(_not(word) if bool(after_word) == (kind == r"\b") else word)
        return _join("or" if kind == "or" else "and", formulas)

    def _derive(self, formula: _Formula, symbol: int) -> _Formula:
        self._spend(1)
        kind = formula[0]
        if kind == "not":
            return _not(self._derive(formula[1], symbol))
        if kind in ("or", "and"):
            return _join(kind, [self._derive(each, symbol) for each in formula[1]])
        if kind == "end" or not formula[1] >> symbol & 1:
            return _FALSE
        key = (formula[2], bool(self._symbols_of[WORD] >> symbol & 1))
        if key not in self._closures:
            self._closures[key] = self._close(*key, ())
        return self._closures[key]


def _join(kind: str, formulas: Iterable[_Formula]) -> _Formula:
    members = frozenset(m for each in formulas for m in (each[1] if each[0] == kind else [each]))
    if (decisive := _TRUE if kind == "or" else _FALSE) in members:
        return decisive
    return next(iter(members)) if len(members) == 1 else (kind, members)


def _not(formula: _Formula) -> _Formula:
    return {_TRUE: _FALSE, _FALSE: _TRUE}.get(formula, ("not", formula))


def _matches(state: Sequence[_Formula]) -> Matches:
    return frozenset(index for index, formula in enumerate(state) if _may_end(formula))


def _may_end(formula: _Formula) -> bool:
    kind = formula[0]
    if kind in ("or", "and"):
        return (any if kind == "or" else all)(map(_may_end, formula[1]))
    return not _may_end(formula[1]) if kind == "not" else bool(kind == "end")


class Dfa:
    """A DFA that starts in state 0. `outcomes` are the sets of regexes that some text matches."""

    def __init__(
        self,
        symbols: dict[int, list[tuple[int, int]]],
        moves: list[list[int]],
        matches: list[Matches],
        spend: Callable[[int], None],
    ) -> None:
        self._symbols, self._moves, self._matches, self._spend = symbols, moves, matches, spend
        self.outcomes = list(dict.fromkeys(matches))

    def regex(self, outcome: Matches) -> str:
        """Return a regex for the texts that have this outcome, by state elimination."""
        after: dict[int, dict[int, str]] = defaultdict(dict)
        before: dict[int, dict[int, str]] = defaultdict(dict)

        def connect(source: int, target: int, text: str) -> None:
            self._spend(1)
            if (other := after[source].get(target, text)) != text:
                text = f"(?:{other}|{text})" if other and text else f"(?:{other or text})?"
            if len(text) > _MAX_REGEX_CHARACTERS:
                raise Inexpressible
            after[source][target] = before[target][source] = text

        def cost(state: int) -> int:
            if after[state].keys() <= {state}:  # It is a dead end.
                return 0
            ins, outs = before[state].values(), after[state].values()
            return sum(map(len, ins)) * len(outs) + sum(map(len, outs)) * len(ins)

        start, end, blocks = -1, -2, self._minimize(outcome)
        left = {block: state for state, block in enumerate(blocks)}
        connect(start, blocks[0], "")
        for block, state in left.items():
            ranges: dict[int, list[tuple[int, int]]] = defaultdict(list)
            for symbol, target in enumerate(self._moves[state]):
                ranges[blocks[target]] += self._symbols[symbol]
            for target, each in ranges.items():
                connect(block, target, write_class(each))
            if self._matches[state] == outcome:
                connect(block, end, "")
        while left:
            self._spend(len(left))
            state = min(left, key=cost)
            del left[state]
            loop = after[state].pop(state, "")
            before[state].pop(state, "")
            for source, head in before[state].items():
                del after[source][state]
                for target, tail in after[state].items():
                    connect(source, target, f"{head}(?:{loop})*{tail}" if loop else head + tail)
            for target in after[state]:
                del before[target][state]
        text = after[start].get(end, write_class(()))
        if max(accumulate((c == "(") - (c == ")") for c in text), default=0) > _MAX_REGEX_DEPTH:
            raise Inexpressible
        return f"^{text}$"

    def _minimize(self, outcome: Matches) -> list[int]:
        """Give equivalent states one number, by Moore's algorithm."""
        blocks, count = [int(each == outcome) for each in self._matches], 0
        while count < (count := len(set(blocks))):
            self._spend(len(blocks))
            numbers: dict[tuple[int, ...], int] = {}
            blocks = [
                numbers.setdefault((block, *map(blocks.__getitem__, row)), len(numbers))
                for block, row in zip(blocks, self._moves, strict=True)
            ]
        return blocks
