"""The top levels of the graph of a tool's schema, which need not be fit to be enforced.

They tell the parser which type an argument has, and give the blank calls that a prompt may show.
"""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.workers import raise_if_cancelled
from tokenwire_server.schemas import dialects, domains, scalars
from tokenwire_server.schemas.builder import Builder
from tokenwire_server.schemas.dialects import Json
from tokenwire_server.schemas.graph import Array, Branch, Constants, Number, Object, String, Union
from tokenwire_server.schemas.schema import as_arguments, stack_limit

_LEVELS = 4  # This reaches the values in a list of records. A schema may have no end.
_BLANKS = {"string": "...", "integer": 0, "number": 0, "boolean": False}


class Outline(NamedTuple):
    """The objects that a tool's arguments may be. With none, they may be any."""

    objects: Sequence[Object] = ()

    @classmethod
    def of(cls, field: str, parsed: Json) -> "Outline":
        with stack_limit(field):
            normal = dialects.normalize(field, as_arguments(parsed), skips_malformed=True)
            builder = Builder(field, normal)
            for level in range(_LEVELS):
                try:
                    builder.fill_level()
                except CallError as error:
                    # The arguments' own types are needed, and deeper ones only refine them.
                    if level < 2 or error.reason is not Reason.LIMIT_EXCEEDED:
                        raise
                    break
        return cls([each for each in builder.root.branches if isinstance(each, Object)])

    def values(self, key: str) -> Union:
        """Return what an argument may be. A union with no branch says nothing."""
        return Union([branch for each in self.objects for branch in _member(each, key).branches])

    def given(self, key: str, value: Any) -> "Outline":
        """Keep the objects that fit this argument, such as the branch that a tag names."""
        fitting = [each for each in self.objects if may_hold(_member(each, key), value)]
        return Outline(fitting or self.objects)

    def blank(self) -> object:
        """Return arguments that show the keys and types, with a blank for each value."""
        return _blank(Union([*self.objects]), _LEVELS) or {}


def type_names(branch: Branch) -> set[str]:
    if isinstance(branch, Constants):
        return set(map(domains.type_of, branch.values))
    if isinstance(branch, Number):
        return {"integer" if branch.step and branch.step.denominator == 1 else "number"}
    return {{String: "string", Array: "array", Object: "object"}[type(branch)]}


def may_hold(values: Union, value: Any, levels: int = _LEVELS) -> bool:
    """Return false if the value's types or numbers are known not to fit."""
    if not (values.branches and levels):
        return True
    return any(_fits(branch, value, levels - 1) for branch in values.branches)


def _fits(branch: Branch, value: Any, levels: int) -> bool:
    if isinstance(branch, Constants):
        return any(v == value and (type(v) is bool) == (type(value) is bool) for v in branch.values)
    if isinstance(branch, Number):
        # Where it could be an integer or a string, `3.0` is more likely a version.
        kinds = (int,) if type_names(branch) == {"integer"} else (int, float)
        return type(value) in kinds and scalars.holds(branch, value)
    if isinstance(branch, Array) and isinstance(value, list):
        items = zip(chain(branch.prefix, repeat(branch.rest)), value, strict=False)
        return all(may_hold(each, item, levels) for each, item in items)
    if isinstance(branch, Object) and isinstance(value, dict):
        return all(may_hold(_member(branch, key), each, levels) for key, each in value.items())
    return isinstance(branch, String) and isinstance(value, str)


def _member(node: Object, key: str) -> Union:
    others = (branch for _, values in node.others for branch in values.branches)
    return node.properties[key] if key in node.properties else Union([*others])


def _blank(values: Union, levels: int) -> object:
    raise_if_cancelled()
    names = {name for branch in values.branches for name in type_names(branch)}
    if blanks := [blank for name, blank in _BLANKS.items() if name in names]:
        return blanks[0]
    for branch in values.branches:
        if isinstance(branch, Array):
            items = branch.prefix or [branch.rest]
            return [_blank(item, levels - 1) for item in items if levels > 1]
        if isinstance(branch, Object):
            members = branch.properties.items() if levels > 1 else ()
            return {key: _blank(each, levels - 1) for key, each in members if each.branches}
    return None
