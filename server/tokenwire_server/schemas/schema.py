"""A caller's JSON Schema, as a graph for grammars and parsers, and as a text for the validator."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.workers import checkpoint
from tokenwire_server.schemas import dialects, domains, graph
from tokenwire_server.schemas.builder import Builder
from tokenwire_server.schemas.dialects import TYPES, Json
from tokenwire_server.schemas.graph import Array, Branch, Constants, Number, Object, String, Union

_NO_PARAMETERS = {"type": ["object"], "properties": {}}
_BLANKS = {"string": "...", "integer": 0, "number": 0, "boolean": False}
_BLANK_LEVELS = 4  # This shows the values of a list of records. A schema may have no end.


class Schema:
    """An enforced schema. One that is malformed, or that nothing satisfies, raises `CallError`."""

    def __init__(self, field: str, parsed: Json, *, is_arguments: bool = False) -> None:
        with _stack_limit(field):
            normal = dialects.normalize(field, _unwrapped(parsed, is_arguments))
            if is_arguments and {k: v for k, v in normal.items() if v != []} == _NO_PARAMETERS:
                normal = normal | {"additionalProperties": False}
            builder = Builder(field, normal)
            while builder.fill_level():
                pass
        graph.prune(field, builder.root)
        self.field, self.root = field, builder.root
        self.source = json.dumps(normal, ensure_ascii=False, separators=(",", ":"))


class ValueTypes(NamedTuple):
    names: frozenset[str]  # `string` is among these only if there are more than `strings`.
    strings: frozenset[str] = frozenset()  # The schema lists these, so they are no other value.


class MemberTypes(NamedTuple):
    """The types that each member of an object may have."""

    declared: Mapping[str, ValueTypes]
    others: ValueTypes


ANY_TYPES = MemberTypes({}, ValueTypes(frozenset(TYPES)))


def argument_types(field: str, parsed: Json) -> MemberTypes:
    """Return the types of a tool's arguments."""
    declared, others = dict[str, list[Union]](), list[Union]()
    for branch in _outline(field, parsed, levels=2).branches:
        assert isinstance(branch, Object)
        others += (values for _, values in branch.others)
        for key, values in branch.properties.items():
            declared.setdefault(key, []).append(values)
    return MemberTypes({key: _types(each) for key, each in declared.items()}, _types(others))


def blank_arguments(field: str, parsed: Json) -> object:
    """Return arguments that show a tool's keys and types, with a blank for each value."""
    return _blank(_outline(field, parsed, _BLANK_LEVELS), _BLANK_LEVELS) or {}


def type_names(branch: Branch) -> set[str]:
    if isinstance(branch, Constants):
        return set(map(domains.type_of, branch.values))
    if isinstance(branch, Number):
        return {"integer" if branch.step and branch.step.denominator == 1 else "number"}
    return {{String: "string", Array: "array", Object: "object"}[type(branch)]}


def _outline(field: str, parsed: Json, levels: int) -> Union:
    """Return the top of the graph of a tool's schema, which need not be fit to be enforced."""
    with _stack_limit(field):
        normal = dialects.normalize(field, _unwrapped(parsed, True), skips_malformed=True)
        builder = Builder(field, normal)
        for _ in range(levels):
            builder.fill_level()
    return builder.root


def _blank(values: Union, levels: int) -> object:
    checkpoint()
    names = {name for branch in values.branches for name in type_names(branch)}
    if scalars := [blank for name, blank in _BLANKS.items() if name in names]:
        return scalars[0]
    for branch in values.branches:
        if isinstance(branch, Array):
            return [
                _blank(item, levels - 1) for item in branch.prefix or [branch.rest] if levels > 1
            ]
        if isinstance(branch, Object):
            members = branch.properties.items() if levels > 1 else ()
            return {key: _blank(each, levels - 1) for key, each in members if each.branches}
    return None


def _types(unions: list[Union]) -> ValueTypes:
    if not (branches := [branch for each in unions for branch in each.branches]):
        return ANY_TYPES.others
    constants = (value for b in branches if isinstance(b, Constants) for value in b.values)
    names = frozenset(name for branch in branches for name in type_names(branch))
    if not any(isinstance(branch, String) for branch in branches):
        names -= {"string"}
    return ValueTypes(names, frozenset(each for each in constants if isinstance(each, str)))


def _unwrapped(parsed: Json, is_arguments: bool) -> Json:
    """A tool's arguments are an object, whatever type their schema gives them."""
    parsed = dialects.unwrap(parsed)
    return parsed | {"type": "object", "nullable": False} if is_arguments else parsed


@contextmanager
def _stack_limit(field: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        message = "its references are nested more deeply than the limit of the server's stack"
        raise CallError(Reason.LIMIT_EXCEEDED, message, field=field) from None
