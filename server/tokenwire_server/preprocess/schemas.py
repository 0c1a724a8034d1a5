"""Narrow a schema to what llguidance enforces exactly, so that any answer is still valid.

A schema may be malformed anywhere. What is not understood here is left for llguidance to report.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, invalid
from tokenwire_server.core.workers import checkpoint

# llguidance holds numbers as doubles.
_EXACT = 2**53
# Pydantic writes these, and they say nothing about the text.
_FREE_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
_UUID_FORMATS = tuple(f"uuid{version}" for version in range(1, 9))
_LITERAL_KEYWORDS = {"const", "enum", "default", "examples"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


def narrow(field: str, schema: dict[str, Any]) -> None:
    """Rewrite the schema in place, or refuse it."""
    parts = list(subschemas(schema))
    # The time to compile grows with the square of an object's optional properties.
    limits.check_size(field, parts, limits.SUBSCHEMAS, "subschemas")
    _check_references(field, schema)
    for node in parts:
        _check_alternatives(field, node)
        _narrow_numbers(field, node)
        _narrow_format(node)
        _require_discriminator(node, schema)
        # llguidance counts a key that is written twice as two.
        if keyword(node, "minProperties", int) > max(len(keyword(node, "required", list)), 1):
            raise invalid(field, "minProperties cannot be enforced beyond the required properties")


def _check_alternatives(field: str, node: dict[str, Any]) -> None:
    """llguidance multiplies them out. This spares the commonest such schema the time limit."""
    members = [each for each in keyword(node, "allOf", list) if isinstance(each, dict)]
    unions = [n for m in members for k in ("anyOf", "oneOf") if (n := len(keyword(m, k, list)))]
    if len(unions) > 1 and math.prod(unions) > (limit := limits.ALTERNATIVES):
        message = f"an allOf passes the limit of {limit} combinations of its members' branches"
        raise CallError(Reason.LIMIT_EXCEEDED, message, field=field, limit=limit)


def _narrow_numbers(field: str, node: dict[str, Any]) -> None:
    for name, sign in (("maximum", 1), ("minimum", -1)):
        for bound in (name, f"exclusive{name.title()}"):
            value = node.get(bound)
            if isinstance(value, int | float) and value * sign > _EXACT:
                node[bound] = _EXACT * sign
    exact = ("const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    if any(_is_inexact(node.get(name)) for name in exact):
        raise invalid(field, "an integer beyond 2^53 cannot be enforced; use a string")


def _is_inexact(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT


def _narrow_format(node: dict[str, Any]) -> None:
    name = keyword(node, "format", str)
    if name in _FREE_FORMATS:
        del node["format"]
    elif name in _UUID_FORMATS and "pattern" not in node:
        node["format"], node["pattern"] = "uuid", f"^.{{14}}{name[-1]}.{{4}}[89ab].{{16}}$"


def _require_discriminator(node: dict[str, Any], root: dict[str, Any]) -> None:
    """The branches of a `oneOf` must not overlap, and they do while their tag may be left out."""
    tag = keyword(keyword(node, "discriminator", dict), "propertyName", str)
    for branch in keyword(node, "oneOf", list) if tag else ():
        target = resolve(root, keyword(branch, "$ref", str)) if isinstance(branch, dict) else None
        target = target or branch
        if isinstance(target, dict) and tag not in keyword(target, "required", list):
            target["required"] = [*keyword(target, "required", list), tag]


def subschemas(node: Any) -> Iterator[dict[str, Any]]:
    """Yield each schema in `node`."""
    if isinstance(node, list):
        for item in node:
            yield from subschemas(item)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key in _NAMED_SCHEMAS and isinstance(value, dict):
                yield from subschemas(list(value.values()))
            elif key not in _LITERAL_KEYWORDS:
                yield from subschemas(value)


def resolve(schema: Any, reference: str) -> Any:
    """Return `None` for an anchor, an id or a broken pointer, which are llguidance's to judge."""
    if reference.partition("/")[0] != "#":
        return None
    try:
        return Resource.opaque(schema).pointer(reference[1:], Registry[Any]().resolver()).contents
    except (Unresolvable, TypeError, ValueError):
        return None


def keyword(node: dict[str, Any], name: str, kind: type) -> Any:
    """Return an empty value in place of one of another kind, which llguidance will report."""
    value = node.get(name)
    return value if isinstance(value, kind) else kind()


def _check_references(field: str, schema: dict[str, Any]) -> None:
    targets = {reference: resolve(schema, reference) for reference in _references(schema)}
    needed_by = defaultdict(list)
    for reference, target in targets.items():
        if not (reference.startswith("#") or "$id" in schema):
            raise invalid(field, f"the $ref {reference} is remote; put its target under $defs")
        checkpoint()
        for needed in _references(target):
            needed_by[needed].append(reference)
    # A target can end once it needs only targets that can. Those that are left need each other.
    endless, unsure = set(targets), set(targets)
    while unsure:
        ending = {reference for reference in unsure if _can_end(targets[reference], endless)}
        endless -= ending
        unsure = endless.intersection(each for needed in ending for each in needed_by[needed])
    if endless:
        raise invalid(field, f"can never end: each value of {min(endless)} must hold another")


def _references(schema: Any) -> set[str]:
    return {keyword(node, "$ref", str) for node in subschemas(schema)} - {""}


def _can_end(node: Any, endless: set[str]) -> bool:
    checkpoint()
    if not isinstance(node, dict):
        return True

    def ends(name: str) -> list[bool]:
        return [_can_end(item, endless) for item in keyword(node, name, list)]

    if keyword(node, "$ref", str) in endless or not all(ends("allOf")):
        return False
    if any(branches and not any(branches) for branches in map(ends, ("anyOf", "oneOf"))):
        return False
    kinds = keyword(node, "type", list) or [node.get("type")]
    if any(kind not in ("object", "array") for kind in kinds):
        return True
    # A part that is needed twice is visited once, or nesting would take exponential time.
    needs = ({id(part): part for part in _parts(node, kind)}.values() for kind in set(kinds))
    return any(all(_can_end(part, endless) for part in parts) for parts in needs)


def _parts(node: dict[str, Any], kind: str) -> list[Any]:
    """Return the schemas of what the smallest object or array must hold."""
    if kind == "object":
        properties, others = keyword(node, "properties", dict), node.get("additionalProperties")
        return [properties.get(str(name), others) for name in keyword(node, "required", list)]
    items = [*keyword(node, "prefixItems", list), node.get("items")]
    return items[: keyword(node, "minItems", int)]
