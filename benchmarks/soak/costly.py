"""Requests that cost a server far more than an ordinary one. A constraint is a call's option."""

import json
from collections.abc import Callable
from typing import Any, TypeAlias

from tokenwire.v1 import generation_pb2 as pb

Options: TypeAlias = dict[str, Any]
Maker: TypeAlias = Callable[[int], pb.GenerateRequest]  # It takes the number of the request.

_OPEN = {"type": "object"}


def _closed(properties: Options) -> Options:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _any_of_four(group: int) -> Options:
    names = [f"p{group}_{branch}" for branch in range(4)]
    return {
        "anyOf": [_OPEN | {"properties": {n: {"type": "string"}}, "required": [n]} for n in names]
    }


# These cannot be compiled.
LONG_REPEAT: Options = {"regex": "-{1000000}"}
PRODUCT: Options = {"json_schema": {"allOf": list(map(_any_of_four, range(6)))}}
# Nothing but the time limit stops this one.
SLOW: Options = {
    "json_schema": _closed(
        {f"k{n}": {"minimum": -n - 0.5, "maximum": n + 0.5} for n in range(3000)}
    )
}
# These fail in the middle of an answer, if it is long enough.
AMBIGUOUS: Options = {"lark_grammar": "start: e\ne: e e | /[a-z ]/"}
NESTED_REPEATS: Options = {"regex": "([A-Za-z, ]{1,200}[.]? ?){1,10}"}
DEAD_END: Options = {"lark_grammar": 'start: "a" X\nX: /b/ & /c/'}
# These run.
ANCHORS: Options = {
    "json_schema": _closed({f"p{n}": {"$ref": f"#a{n}"} for n in range(500)})
    | {"$defs": {f"d{n}": {"$anchor": f"a{n}", "type": "boolean"} for n in range(500)}}
}
OPTIONAL_KEYS: Options = {
    "json_schema": _closed({f"k{n}": {"type": "boolean"} for n in range(501)})
}
LARGE_ENUM: Options = {"json_schema": {"enum": [{"id": n} for n in range(2500)]}}

_HUGE_TEXT = "word " * 1_580_000
_MANY_CALLS = pb.Message(role="ROLE_ASSISTANT", tool_calls=[{}] * 8192)
_GREETING = pb.Message(role="ROLE_USER", content="Hi")


def _distinct(constraint: Options, number: int) -> Options:
    """Return the same constraint in other words, so that no cache has it."""
    [(kind, value)] = constraint.items()
    if kind == "json_schema":
        return {kind: json.dumps(value | {"not": {"const": str(number)}})}
    return {kind: f"(?P<n{number}>{value})" if kind == "regex" else f"{value}\n// {number}"}


def _grammar(constraint: Options, max_tokens: int = 24, n: int = 1) -> Maker:
    return lambda number: pb.GenerateRequest(
        prompt="Go on:",
        sampling={"seed": number},
        stopping={"max_tokens": max_tokens},
        constraint=_distinct(constraint, number),
        n=n,
    )


def _always(**fields: Any) -> Maker:
    """Build the request once, since that would hold up the load generator's other calls."""
    request = pb.GenerateRequest(**fields)
    return lambda _: request


# These are refused before they are queued: the first by their form, the others after real work.
REFUSED_AT_ONCE = {
    "long repeat": _grammar(LONG_REPEAT),
    "product of anyOf": _grammar(PRODUCT),
    "huge prompt": _always(prompt=_HUGE_TEXT),
    "many tool calls": _always(chat={"messages": [_MANY_CALLS] * 2}),
}
REFUSED_AFTER_WORK = {
    "slow schema": _grammar(SLOW),
    "special tokens": _always(prompt="<|im_end|>" * 50_000),
    "many messages": _always(chat={"messages": [_GREETING] * 8192}),
}
ABANDONED = {
    "abandoned grammar": _grammar(SLOW),
    "abandoned prompt": _always(prompt=_HUGE_TEXT, truncation="TRUNCATION_KEEP_END"),
}
KINDS = {
    **REFUSED_AT_ONCE,
    **REFUSED_AFTER_WORK,
    **ABANDONED,
    "ambiguous": _grammar(AMBIGUOUS, max_tokens=64),
    "ambiguous choices": _grammar(AMBIGUOUS, n=4),
    "nested repeats": _grammar(NESTED_REPEATS),
    "dead end": _grammar(DEAD_END),
    "anchors": _grammar(ANCHORS),
    "optional keys": _grammar(OPTIONAL_KEYS),
    "large enum": _grammar(LARGE_ENUM),
}
SCORES = {
    "many candidates": pb.ScoreRequest(
        prompt="Pick:", candidates=[f" {n % 10}" for n in range(128)]
    )
}
# Each list of prompts, which goes over HTTP, comes with whether it is valid.
LISTS = {
    "long list": (["Go on:"] * 48, True),
    "bad last prompt": ([*["Go on:"] * 2047, "word " * 9000], False),
}
