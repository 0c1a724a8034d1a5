"""Reason about a schema's patterns, and express them without lookaround, which llguidance lacks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from tokenwire_server.core.workers import raise_if_cancelled
from tokenwire_server.schemas.automata import Automaton, Inexpressible
from tokenwire_server.schemas.automata import Matches as Matches
from tokenwire_server.schemas.regex_syntax import (
    ANYTHING,
    Characters,
    Group,
    Node,
    Repeat,
    Special,
    literal,
    parse,
    walk,
    write,
)

# Work is counted and not timed, so that every replica builds the same grammar.
_STEPS_FOR_ONE, _STEPS_FOR_ALL = 50_000, 150_000
# llguidance gives up on proving that long regexes have a text in common, or that they have none.
_GENERATED_CHARACTERS = 600
_FEW_REPEATS = 8
_LOOKAHEADS = ("(?=", "(?!")
_LOOKAROUNDS = (*_LOOKAHEADS, "(?<=", "(?<!")
_NOTHING = Group("(?:", [[]])
_ANY_TEXT = Repeat(ANYTHING, 0, None, "*")
_GAVE_UP = (Inexpressible, RecursionError)


def unlike(pattern: str) -> str:
    return f"^(?!{_from_start(pattern)})"


def none_of(texts: Sequence[str]) -> str:
    return f"^(?!(?:{'|'.join(map(literal, texts))})$)"


def _from_start(pattern: str) -> str:
    return rf"[\s\S]*(?:{pattern})"


class Patterns:
    """The patterns of one schema, which share a budget of work."""

    def __init__(self) -> None:
        self._steps = self._last_step = 0
        self._plain: dict[tuple[str, ...], list[str]] = {}
        self._automata: dict[tuple[str, ...], Automaton] = {}

    def plain(self, patterns: Sequence[str]) -> list[str]:
        """Return regexes that a text matches all of if it matches the patterns, and seldom else."""
        if (key := tuple(patterns)) not in self._plain:
            conjuncts = [each for pattern in patterns for each in _conjuncts(parse(pattern))]
            regexes, room = [], _GENERATED_CHARACTERS
            for regex in conjuncts:
                text = self._express(regex)
                if len(conjuncts) > 1 and not _is_plain(regex):
                    text = text if len(text) <= room else _write(_loosened(regex, True, True))
                    room -= len(text)
                regexes.append(text)
            self._plain[key] = [text for text in dict.fromkeys(regexes) if text not in ("", "^")]
        return self._plain[key]

    def exact(self, pattern: str) -> str | None:
        """Return a regex for the very same texts, if there is one."""
        return self._exact(parse(pattern))

    def matching(self, patterns: Sequence[str], text: str) -> Matches | None:
        """Tell which patterns match, if that can be told. Python's `re` could take for ever."""
        with suppress(*_GAVE_UP):
            return self._automaton(patterns).run(text)
        return None

    def combinations(self, patterns: Sequence[str], within: Sequence[str]) -> list[Matches] | None:
        """Return each set of patterns that some text matches, of those that match all `within`."""
        needed = frozenset(range(len(patterns), len(patterns) + len(within)))
        with suppress(*_GAVE_UP):
            outcomes = self._automaton([*patterns, *within]).determinize().outcomes
            return [each - needed for each in outcomes if needed <= each]
        return None

    def may_match(self, patterns: Sequence[str], least: int, most: int | None) -> bool:
        """Return false if no text of these lengths is known to match all the patterns."""
        shortest, longest = least, math.inf if most is None else most
        for pattern in patterns if least or most is not None else ():
            lengths = _lengths(whole_match(_loosened(parse(pattern), True, True)))
            shortest, longest = max(shortest, lengths[0]), min(longest, lengths[1])
        return shortest <= longest and (len(patterns) < 2 or self.combinations([], patterns) != [])

    def _express(self, regex: Group) -> str:
        return self._exact(regex) or _write(_loosened(regex, True, True))

    def _exact(self, regex: Group) -> str | None:
        if _is_plain(regex):
            return _write(regex) or "^"
        with suppress(*_GAVE_UP):
            return self._automaton([write(regex)]).determinize().regex(frozenset([0]))
        return None

    def _automaton(self, patterns: Sequence[str]) -> Automaton:
        raise_if_cancelled()
        self._last_step = min(self._steps + _STEPS_FOR_ONE, _STEPS_FOR_ALL)
        self._spend(1)
        if (key := tuple(patterns)) not in self._automata:
            self._spend(sum(map(len, patterns)))
            self._automata[key] = Automaton(list(map(parse, patterns)), self._spend)
        return self._automata[key]

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._last_step:
            raise Inexpressible


def whole_match(regex: Node) -> Group:
    """Return a regex that matches a whole text if this plain one is found in it.

    The anchors that remain in it stand for the empty text.
    """
    assert isinstance(regex, Group)
    return _reaching(_reaching(regex, Special("^")), Special("$"))


def counts_phrases(regex: str) -> bool:
    """Tell whether a plain regex counts many repeats of a part that has no bound on its length."""
    repeats = (node for node in walk(parse(regex)) if isinstance(node, Repeat))
    return any((r.most or 0) > _FEW_REPEATS and _lengths(r.item)[1] == math.inf for r in repeats)


def _reaching(group: Group, anchor: Special) -> Group:
    """Extend each branch that lacks this anchor to that edge of the text."""
    branches, inwards = [], 1 if anchor.text == "^" else -1
    for branch in group.branches:
        items = branch[::inwards]
        edge = next((item for item in items if not isinstance(item, Special)), None)
        if anchor not in items and isinstance(edge, Group) and anchor in walk(edge):
            items[items.index(edge)] = _reaching(edge, anchor)
        elif anchor not in items:
            items.insert(0, _ANY_TEXT)
        branches.append(items[::inwards])
    return Group(group.opener, branches)


def _lengths(node: Node) -> tuple[int, float]:
    """Return the lengths of the shortest and the longest text that a plain regex matches."""
    if isinstance(node, Repeat):
        shortest, longest = _lengths(node.item)
        most = math.inf if node.most is None else node.most
        return shortest * node.least, longest and most and longest * most
    if not isinstance(node, Group):
        return (1, 1) if isinstance(node, Characters) else (0, 0)
    branches = [[_lengths(item) for item in branch] for branch in node.branches]
    shortest = min(sum(low for low, _ in branch) for branch in branches)
    return shortest, max(sum(high for _, high in branch) for branch in branches)


def _conjuncts(regex: Group) -> Iterator[Group]:
    """Split `^(?=a)(?!b)c` into `^c`, `^a` and `^(?!b)`, whose product could be too large."""
    [first, *others], start = regex.branches, Special("^")
    if others or first[:1] != [start]:
        yield regex
        return
    lookaheads = []
    for item in first[1:]:
        if not (isinstance(item, Group) and item.opener in _LOOKAHEADS):
            break
        lookaheads.append(item._replace(opener="(?:") if item.opener == "(?=" else item)
    if (rest := first[1 + len(lookaheads) :]) or not lookaheads:
        yield Group("", [[start, *rest]])
    yield from (Group("", [[start, each]]) for each in lookaheads)


def _is_plain(regex: Group) -> bool:
    return _loosened(regex, True, True) == regex


def _loosened(node: Node, first: bool, last: bool) -> Node:
    """Leave out what llguidance lacks. It takes an anchor only at the regex's own edge."""
    if isinstance(node, Characters):
        return node
    if isinstance(node, Repeat):
        return node._replace(item=_loosened(node.item, False, False))
    if isinstance(node, Special):
        if node.text in ("^", "$", r"\b", r"\B"):
            return node if {"^": first, "$": last}.get(node.text) else _NOTHING
        if _is_flags(node.text):  # The flag m is about anchors.
            return Special(node.text.replace("m", "")) if node.text != "(?m)" else _NOTHING
        return Group("(?:", [[_ANY_TEXT]])
    if node.opener in _LOOKAROUNDS:
        return _NOTHING
    branches = []
    for branch in node.branches:
        solid = [index for index, item in enumerate(branch) if not isinstance(item, Special)]
        start, end = (solid[0], solid[-1]) if solid else (len(branch), 0)
        items = enumerate(branch)
        branches.append([_loosened(n, first and i <= start, last and i >= end) for i, n in items])
    return Group("(?:" if node.opener == "(?>" else node.opener, branches)


def _is_flags(text: str) -> bool:
    return text.startswith("(?") and text[2:-1].replace("-", "").isalpha()


def _write(regex: Node) -> str:
    """In ECMAScript a dot matches no line break, unless the flag s is set."""
    marks = (n.opener if isinstance(n, Group) else n.text for n in walk(regex))
    is_dotall = any(_is_flags(mark) and "s" in mark for mark in marks)
    return write(regex, dot=ANYTHING.text if is_dotall else r"[^\n\r]")
