"""Other ways to write a tool, for a template that describes schemas in its own words.

Such a template knows a few keywords, and prints `any` or nothing for the rest, or fails.
"""

from collections.abc import Callable
from typing import Any, TypeAlias
from urllib.parse import unquote

from tokenwire_server.formats.arguments.base import dumps
from tokenwire_server.preprocess.chat.conversation import Entry

Form: TypeAlias = Callable[[Entry], Entry]

BRANCHES = ("anyOf", "oneOf", "allOf", "prefixItems")
DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
_NESTED = (
    *BRANCHES,
    *("items", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("if", "then", "else", "not"),
)
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
# References can multiply a schema without end. Beyond these bounds they stay references.
_MAX_INLINED_CHARACTERS = 2**14
_MAX_INLINED_DEPTH = 16


def with_subschemas(schema: Entry, change: Callable[[Any], Any]) -> Entry:
    """Return a copy of a schema, with `change` applied to each schema directly inside it."""
    node = dict(schema)
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            node[keyword] = {name: change(each) for name, each in value.items()}
        elif keyword in _NESTED:
            node[keyword] = list(map(change, value)) if isinstance(value, list) else change(value)
    return node


def as_sent(tool: Entry) -> Entry:
    return tool


def inlined(tool: Entry) -> Entry:
    """Say the same without references, constants and unions with null, where that can be done."""
    return _with(tool, parameters=_Inliner(tool["function"]["parameters"]).schema())


def completed(tool: Entry) -> Entry:
    """Also add the keywords that templates take for granted."""
    return _with(tool, parameters=_completed(inlined(tool)["function"]["parameters"]))


def quoted(tool: Entry) -> Entry:
    """Give the template an outline of the schema, and put the whole of it in the description."""
    function = tool["function"]
    text = f"{function['description']} The arguments follow this JSON Schema: "
    outline = _completed(_outline(inlined(tool)["function"]["parameters"]) | {"type": "object"})
    return _with(
        tool, description=text.lstrip() + dumps(function["parameters"]), parameters=outline
    )


def _with(tool: Entry, **fields: object) -> Entry:
    return tool | {"function": tool["function"] | fields}


class _Inliner:
    def __init__(self, root: Entry) -> None:
        self._root, self._room, self._refers = root, _MAX_INLINED_CHARACTERS, False

    def schema(self) -> Entry:
        body = {key: value for key, value in self._root.items() if key not in DEFINITIONS}
        node: Entry = self._node(body, ("#",), 0)
        return self._root | node if self._refers else node

    def _node(self, schema: Any, within: tuple[str, ...], depth: int) -> Any:
        """`within` holds the references that lead here, none of which can be inlined again."""
        if not isinstance(schema, dict):
            return schema
        node = with_subschemas(schema, lambda each: self._node(each, within, depth + 1))
        if "$ref" in node:
            reference = node["$ref"]
            may_inline = reference not in within and depth < _MAX_INLINED_DEPTH and self._room > 0
            if may_inline and (target := self._target(reference)) is not None:
                self._room -= len(dumps(target))
                inner = self._node(target, (*within, reference), depth + 1)
                node = _merged(node, "$ref", inner)
            self._refers |= "$ref" in node
        return _simplified(node)

    def _target(self, reference: object) -> Entry | None:
        if not (isinstance(reference, str) and reference.startswith("#/")):
            return None
        node: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        return node if isinstance(node, dict) else None


def _merged(node: Entry, keyword: str, inner: Entry) -> Entry:
    """Replace a keyword with the one schema that it stands for, unless the two disagree."""
    outer = {key: value for key, value in node.items() if key != keyword}
    shared = (outer.keys() & inner.keys()) - {"description", "title", "default"}
    return node if any(outer[key] != inner[key] for key in shared) else inner | outer


def _simplified(node: Entry) -> Entry:
    if "const" in node:
        node = _merged(node, "const", {"enum": [node["const"]]})
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(branches := node.get(keyword), list):
            others = [each for each in branches if each != {"type": "null"}]
            if len(others) == 1 and isinstance(others[0], dict):
                null = {"nullable": True} if others != branches else {}
                node = _merged(node, keyword, others[0] | null)
    if isinstance(types := node.get("type"), list):
        if len(others := [each for each in types if each != "null"]) == 1:
            node = node | {"type": others[0]} | ({"nullable": True} if others != types else {})
    elif types is None and isinstance(values := node.get("enum"), list):
        kinds = {_TYPES.get(type(each)) for each in values}
        if len(kinds) == 1 and None not in kinds:
            node = node | {"type": kinds.pop()}
    return node


def _outline(schema: Any) -> Entry:
    """Keep only the keywords that every template can take."""
    if not isinstance(schema, dict):
        return {}
    node = {key: schema[key] for key in ("type", "nullable", "required") if key in schema}
    if isinstance(properties := schema.get("properties"), dict):
        node["properties"] = {name: _outline(each) for name, each in properties.items()}
    if "items" in schema:
        node["items"] = _outline(schema["items"])
    if node.get("type") == "string" and "enum" in schema:
        node["enum"] = schema["enum"]
    return node


def _completed(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    node = {"description": "", **with_subschemas(schema, _completed)}
    if "properties" in node:
        node.setdefault("type", "object")
    if node.get("type") == "array":
        node.setdefault("items", {})
    elif node.get("type") == "object":
        node.setdefault("properties", {})
        node.setdefault("required", [])
        node.setdefault("additionalProperties", {})
    return node
