"""Rewrite `not`, `if` and dependencies as unions, which a grammar can express."""

from collections.abc import Iterator
from typing import Any

from tokenwire_server.schemas import domains, patterns
from tokenwire_server.schemas.dialects import TYPE_OF, Json

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTS = ("Length", "Items", "Properties")
_MAX_COUNT = 64  # llguidance gives up on a pattern beside a far larger least length.


def implications(node: Json) -> Iterator[Json]:
    """Yield a union for the node's `if`, and one for each of its dependencies."""
    if "if" in node and ("then" in node or "else" in node):
        holds = {"allOf": [node["if"], node.get("then", True)]}
        yield {"anyOf": [holds, {"allOf": [{"not": node["if"]}, node.get("else", True)]}]}
    needs = [(name, {"required": each}) for name, each in node.get("dependentRequired", {}).items()]
    for name, schema in (*needs, *node.get("dependentSchemas", {}).items()):
        present = {"type": ["object"], "required": [name], "allOf": [schema]}
        yield {"anyOf": [{"properties": {name: False}}, present]}


def negation(node: Json) -> Json:
    """Return a union of the ways to break the node. It allows too much where they are not known.

    It negates the node's own keywords, and leaves a `not` around each subschema.
    """
    return {"anyOf": [way for keyword, value in node.items() for way in _ways(keyword, value)]}


def _ways(keyword: str, value: Any) -> list[Any]:
    if keyword in domains.KEYWORDS:
        return [{"not": {keyword: value}}]
    if keyword in TYPE_OF:
        return [{"type": [TYPE_OF[keyword]], **way} for way in _ways_in_type(keyword, value)]
    if keyword == "$ref":
        return [{"not": {"$ref": value}}]
    if keyword == "allOf":
        return [{"not": member} for member in value]
    if keyword == "anyOf":
        return [{"allOf": [{"not": member} for member in value]}]
    if keyword == "not":
        return [value]
    return [True] if keyword in ("oneOf", "if") else []


def _ways_in_type(keyword: str, value: Any) -> list[Json]:
    if value is True and keyword not in ("uniqueItems", "contains"):
        return []
    if keyword == "required":
        return [{"properties": {name: False}} for name in value]
    if keyword == "properties":
        return [{"required": [k], "properties": {k: {"not": v}}} for k, v in value.items()]
    if keyword == "pattern":
        return [{"pattern": patterns.unlike(value)}]
    if keyword in _OPPOSITE_BOUNDS:
        return [{_OPPOSITE_BOUNDS[keyword]: value}]
    if (counted := keyword[3:]) in _COUNTS:
        if keyword.startswith("max"):
            return [{f"min{counted}": value + 1} if value < _MAX_COUNT else {}]
        return [{f"max{counted}": value - 1}] if value else []
    return [{}]
