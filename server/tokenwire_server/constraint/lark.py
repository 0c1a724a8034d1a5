"""Write grammars in llguidance's Lark, the one form that our sampler and vLLM both take.

Each function gives an expression for the right side of a rule.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from llguidance import regex_to_lark

from tokenwire_server.stream.answer import Markup
from tokenwire_server.stream.formats import ToolFormat


def json_value(schema: Mapping[str, Any], *, spaced: bool = False) -> str:
    """With no free whitespace, in which a model can go on for ever."""
    space = " " * spaced
    layout = {
        "whitespace_flexible": False,
        "item_separator": f",{space}",
        "key_separator": f":{space}",
        # With \u, an extra key could spell a declared one and escape its schema.
        "json_allowed_escapes": 'nrbtf\\"',
    }
    # Ours replaces the schema's own, with which it could ask that keywords go unenforced.
    return f"%json {json.dumps({**schema, 'x-guidance': layout}, ensure_ascii=False)}"


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""'


def one_of(texts: Iterable[str]) -> str:
    """One token of the grammar, however many texts there are."""
    escaped = ("".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text) for text in texts)
    return f"/({'|'.join(escaped)})/"


def nested(grammar: str) -> str:
    return f"%lark {{\n{grammar}\n}}"


def whole_answer(
    body: str | None, tools: Mapping[str, str], markup: Markup, *, one_call: bool
) -> str:
    """A grammar: any thinking, and then `body` or calls of `tools`, whose arguments are given."""
    rules = {
        "start": "answer",
        "answer": " | ".join(["body"] * bool(body) + ["calls"] * bool(tools)),
    }
    if body:
        rules["body"] = body
    if tools:
        assert markup.tool_format
        # Beside a body, a call needs its opener, or its "{" would commit the lexer to a call.
        syntax = replace(markup.tool_format, bare=False) if body else markup.tool_format
        rules |= _call_rules(tools, syntax, markup, one_call)
    if markup.reasoning:
        rules |= _thinking_rules(markup)
    # The first line is how vLLM tells Lark from GBNF.
    return "%llguidance {}\n" + "".join(f"{name}: {rule}\n" for name, rule in rules.items())


def _call_rules(
    tools: Mapping[str, str], syntax: ToolFormat, markup: Markup, one_call: bool
) -> dict[str, str]:
    start, joint, end = (
        _literal(text, markup) for text in (syntax.block_start, syntax.joint, syntax.block_end)
    )
    more = "" if one_call or syntax.between is None else f"({joint} call)*"
    rules, calls = {"calls": f"{start} call {more} {end}"}, []
    for index, (name, arguments) in enumerate(tools.items()):
        rules[f"arguments{index}"] = arguments
        head = _literal(syntax.head.replace("NAME", name), markup)
        calls.append(f"{head} arguments{index} {_literal(syntax.tail, markup)}")
    return rules | {"call": " | ".join(calls)}


def _thinking_rules(markup: Markup) -> dict[str, str]:
    """The block ends where the text first spells the closer, as it does for the splitter."""
    markers = markup.reasoning
    assert markers
    closer, anything = _string(markers.closer), "/(?s:.*)/"
    if markers.closer in markup.marker_ids:
        rules = {"thought": f"THOUGHT {_literal(markers.closer, markup)}"}
        rules["THOUGHT"] = f"{anything} & ~({anything} {closer} {anything})"
    else:
        rules = {"thought[lazy]": f"{anything} {closer}"}
    block = f"thought {_literal(markers.gap, markup)}"
    if not markup.reasoning_opened:
        block = f"({_literal(markers.opener, markup)} {block})?"
    return rules | {"start": f"{block} answer"}


def _literal(text: str, markup: Markup) -> str:
    """A marker that is one token goes by its id, since no text can match a special token."""
    ids = markup.marker_ids
    parts = re.split(f"({'|'.join(map(re.escape, ids))})", text) if ids else [text]
    return " ".join(f"<[{ids[part]}]>" if part in ids else _string(part) for part in parts if part)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
