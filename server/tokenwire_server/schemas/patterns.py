"""Express a schema's patterns for llguidance, whose regexes have no lookaround."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from tokenwire_server.core.workers import checkpoint
from tokenwire_server.schemas.automata import Automaton, Inexpressible, Matches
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
_LOOKAHEADS = ("(?=", "(?!")
_LOOKAROUNDS = (*_LOOKAHEADS, "(?<=", "(?<!")
_NOTHING = Group("(?:", [[]])
_GAVE_UP = (Inexpressible, RecursionError)


def all_of(patterns: Sequence[str]) -> str:
    if len(patterns) == 1:
        return patterns[0]
    return "^" + "".join(f"(?={_from_start(pattern)})" for pattern in patterns)


def any_of(patterns: Sequence[str]) -> str:
    return patterns[0] if len(patterns) == 1 else "|".join(f"(?:{each})" for each in patterns)


def unlike(pattern: str) -> str:
    return f"^(?!{_from_start(pattern)})"


def exactly(text: str) -> str:
    return f"^{literal(text)}$"


def none_of(texts: Sequence[str]) -> str:
    return f"^(?!(?:{'|'.join(map(literal, texts))})$)"


def _from_start(pattern: str) -> str:
    return rf"[\s\S]*(?:{pattern})"


class Patterns:
    """It serves one schema, whose patterns share a budget of work."""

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

    def single(self, pattern: str) -> str:
        """Do the same in one regex, which is all that a key can have."""
        regex = parse(pattern)
        return self._exact(regex) or self._express(next(_conjuncts(regex)))

    def matching(self, patterns: Sequence[str], text: str) -> Matches | None:
        """Tell which patterns match, if that can be told. Python's `re` could take for ever."""
        with suppress(*_GAVE_UP):
            return self._automaton(patterns).run(text)
        return None

    def overlap(self, patterns: Sequence[str]) -> bool:
        """Tell whether some text is known to match two of the patterns."""
        with suppress(*_GAVE_UP):
            return any(len(each) > 1 for each in self._automaton(patterns).determinize().outcomes)
        return False

    def partition(self, patterns: Sequence[str], within: str) -> dict[Matches, str]:
        """Divide the texts that match `within` by which patterns they match, or return nothing."""
        with suppress(*_GAVE_UP):
            dfa, last = self._automaton([*patterns, within]).determinize(), len(patterns)
            regions = {each - {last}: dfa.regex(each) for each in dfa.outcomes if last in each}
            if len(regions) == 1 or sum(map(len, regions.values())) <= _GENERATED_CHARACTERS:
                return regions
        return {}

    def _express(self, regex: Group) -> str:
        return self._exact(regex) or _write(_loosened(regex, True, True))

    def _exact(self, regex: Group) -> str | None:
        if _is_plain(regex):
            return _write(regex) or "^"
        with suppress(*_GAVE_UP):
            return self._automaton([write(regex)]).determinize().regex(frozenset([0]))
        return None

    def _automaton(self, patterns: Sequence[str]) -> Automaton:
        checkpoint()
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
        return Group("(?:", [[Repeat(ANYTHING, 0, None, "*")]])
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
    """In ECMAScript a dot matches no carriage return, and in Rust it does."""
    marks = (n.opener if isinstance(n, Group) else n.text for n in walk(regex))
    return write(regex, dot="." if any(_is_flags(m) and "s" in m for m in marks) else r"[^\n\r]")
