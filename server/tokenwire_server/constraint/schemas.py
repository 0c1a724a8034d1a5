"""What llguidance does not check of a JSON Schema: that a value of it can end."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from tokenwire_server.errors import CallError, Reason, invalid

# llguidance follows them on the native stack.
_MOST_REFERENCES = 512
_LITERAL_KEYWORDS = {"const", "enum", "default", "examples"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


def check_references(field: str, schema: dict[str, Any]) -> None:
    targets = {}
    for reference in _references(schema):
        if not (reference.startswith("#") or "$id" in schema):
            raise invalid(field, f"the $ref {reference} is remote; put its target under $defs")
        targets[reference] = _resolve(schema, reference)
    if len(targets) > _MOST_REFERENCES:
        message = f"refers to {len(targets)} schemas; the limit is {_MOST_REFERENCES}"
        raise CallError(Reason.LIMIT_EXCEEDED, message, field=field, limit=_MOST_REFERENCES)
    # A target can end once it needs only targets that can. Those that are left need each other.
    endless = set(targets)
    while ending := {ref for ref in endless if _can_end(targets[ref], endless)}:
        endless -= ending
    if endless:
        raise invalid(field, f"can never end: each value of {min(endless)} must hold another")


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _references(item)
    elif isinstance(node, dict):
        for key, value in node.items():
            if key == "$ref" and isinstance(value, str):
                yield value
            elif key in _NAMED_SCHEMAS and isinstance(value, dict):
                yield from _references(list(value.values()))
            elif key not in _LITERAL_KEYWORDS:
                yield from _references(value)


def _resolve(schema: Any, reference: str) -> Any:
    """`None` for an anchor, an id or a broken pointer, which are llguidance's to judge."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    for part in unquote(reference).split("/")[1:]:
        try:
            key = (
                int(part)
                if isinstance(schema, list)
                else part.replace("~1", "/").replace("~0", "~")
            )
            schema = schema[key]
        except (LookupError, TypeError, ValueError):
            return None
    return schema


def _can_end(node: Any, endless: set[str]) -> bool:
    if not isinstance(node, dict):
        return True

    def ends(keyword: str) -> list[bool]:
        return [_can_end(item, endless) for item in _get(node, keyword, list)]

    if _get(node, "$ref", str) in endless or not all(ends("allOf")):
        return False
    if any(branches and not any(branches) for branches in map(ends, ("anyOf", "oneOf"))):
        return False
    kinds = _get(node, "type", list) or [node.get("type")]
    return any(all(_can_end(part, endless) for part in _parts(node, kind)) for kind in kinds)


def _parts(node: dict[str, Any], kind: object) -> list[Any]:
    """The schemas of what the smallest value of this kind must hold."""
    if kind == "object":
        properties, others = _get(node, "properties", dict), node.get("additionalProperties")
        return [properties.get(str(name), others) for name in _get(node, "required", list)]
    if kind == "array":
        items = [*_get(node, "prefixItems", list), node.get("items")]
        return items[: _get(node, "minItems", int)]
    return []


def _get(node: dict[str, Any], keyword: str, kind: type) -> Any:
    """Empty if the value is of another kind, which llguidance will report."""
    value = node.get(keyword)
    return value if isinstance(value, kind) else kind()
