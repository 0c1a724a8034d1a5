"""Translate GBNF, the grammars of llama.cpp and vLLM, into Lark with the same sentences.

llguidance's own converter makes a lexeme of each rule that it can. Its lexer is greedy, so after
`[ \\n]*` no `"\\n"` could ever follow. Here a grammar with no recursion is one lexeme, and in any
other each character is one.
"""

import re
from graphlib import CycleError, TopologicalSorter

from tokenwire_server.core.workers import raise_if_cancelled

_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\r\n]*)
    | (?P<head>[\w-]+)[ \t]*::=
    | (?P<name>[\w-]+)
    | "(?P<literal>(?:\\.|[^"\\])*+)"
    | \[(?P<set>(?:\\.|[^\]\\])*+)\]
    | (?P<operator>[()|*+?.]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
    | (?P<unknown>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_CHARACTERS = re.compile(_CHARACTER, re.DOTALL)
_RANGES = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_NEVER = re.compile(r"\{0+(,0+)?\}")
_NOTHING = '("")'  # llama.cpp reads `[]` and `[^]` as no item at all, which cannot be repeated.
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{each: each for each in '\\"[]-'}}


def is_gbnf(source: str) -> bool:
    return bool(_RULE.search(source))


def to_lark(source: str) -> str:
    """Raise `ValueError` if `source` is not GBNF."""
    rules = _read_rules(source)
    uses = {name: {each["name"] for each in body if each["name"]} for name, body in rules.items()}
    if missing := {"root"}.union(*uses.values()).difference(rules):
        raise ValueError(f"the rule {min(missing)!r} is not defined")
    try:
        TopologicalSorter(uses).prepare()
        prefix = "RULE"
    except CycleError:
        prefix = "rule"
    names = {name: f"{prefix}_{index}" for index, name in enumerate(rules)}
    lines = (f"{names[name]}: {_expression(body, names)}" for name, body in rules.items())
    return "\n".join((f"start: {names['root']}", *lines))


def _read_rules(source: str) -> dict[str, list[re.Match[str]]]:
    rules: dict[str, list[re.Match[str]]] = {}
    body = None
    for token in _TOKEN.finditer(source):
        raise_if_cancelled()
        if token["head"]:
            body = rules[token["head"]] = []
        elif not token["space"]:
            if body is None or token["unknown"]:
                line = source.count("\n", 0, token.start()) + 1
                raise ValueError(f"line {line}: {token[0]!r} is unexpected here")
            body.append(token)
    return rules


def _expression(body: list[re.Match[str]], names: dict[str, str]) -> str:
    words: list[str] = []
    wraps: list[int] = []  # This many more brackets open before each word.
    groups: list[int] = []  # Each open group starts at one of these words.
    start = None  # The item that a repetition would apply to starts here.
    for word in (*(_word(token, names) for token in body), ")"):
        if not _is_repetition(word):
            if word in ("|", ")") and words[-1:] in ([], ["("], ["|"]):
                words.append('""')  # GBNF leaves an empty alternative blank.
                wraps.append(0)
            if word == "(":
                groups.append(len(words))
            start = groups.pop() if word == ")" and groups else len(words)
            start = None if word in ("(", "|", _NOTHING) else start
        elif start is None:
            raise ValueError(f"{word} has nothing before it to repeat")
        elif _NEVER.fullmatch(word):
            del words[start:], wraps[start:]
            word = '""'
        elif _is_repetition(words[-1]):  # Lark takes one repetition for each item.
            wraps[start] += 1
            words[-1] += ")"
        words.append(word)
        wraps.append(0)
    return " ".join("(" * count + word for count, word in zip(wraps[:-1], words, strict=False))


def _is_repetition(word: str) -> bool:
    return word[0] in "*+?{"


def _word(token: re.Match[str], names: dict[str, str]) -> str:
    if token["name"]:
        return names[token["name"]]
    if token["operator"]:
        return "/(?s:.)/" if token[0] == "." else "".join(token[0].split())
    if (listed := token["set"]) is not None:
        if not (ranges := _RANGES.findall(listed.removeprefix("^"))):
            return _NOTHING
        members = "".join("-".join(map(_escaped, filter(None, ends))) for ends in ranges)
        return f"/[{'^' * listed.startswith('^')}{members}]/"
    characters = [f"/{_escaped(each)}/" for each in _CHARACTERS.findall(token["literal"])]
    return f"({' '.join(characters)})" if characters else '""'


def _escaped(written: str) -> str:
    """Return one character of GBNF in a form that is plain anywhere in a regular expression."""
    if len(written) > 2:
        return f"\\x{{{written[2:]}}}"
    if len(written) == 2 and written[1] not in _ESCAPES:
        raise ValueError(f"{written} is not an escape")
    return f"\\x{{{ord(_ESCAPES[written[1]] if len(written) == 2 else written):x}}}"
