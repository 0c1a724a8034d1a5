"""See a schema as the types that it allows, for formats that write each type in its own way.

This view may allow more than the schema does, since a finished call is checked against that.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote

from tokenwire_server.core.workers import checkpoint

NESTED = frozenset({"object", "array"})
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_MOST_ALTERNATIVES = 256
_MOST_STEPS = 1024  # This bounds the work on a schema whose references never end.


class ValueTypes(NamedTuple):
    names: frozenset[str]
    strings: frozenset[str] = frozenset()  # The schema lists these, so they are no other value.


class MemberTypes(NamedTuple):
    """The types that each member of an object may have."""

    declared: Mapping[str, ValueTypes]
    others: ValueTypes


ANY_TYPES = MemberTypes({}, ValueTypes(frozenset(_TYPES.values())))


class Property(NamedTuple):
    key: str
    shape: "Shape"
    required: bool


@dataclass(frozen=True)
class Shape:
    """Its work blocks, and grows with the schema."""

    node: dict[str, Any]
    root: dict[str, Any]  # References point into this.

    @classmethod
    def of(cls, schema: dict[str, Any]) -> "Shape":
        return cls(schema, schema)

    @cached_property
    def alternatives(self) -> list["Shape"]:
        """Return shapes that each have one `type`, and no reference or union at their top."""
        typed = (each for node in self._branches() for each in _by_type(node))
        return [Shape(node, self.root) for node in islice(typed, _MOST_ALTERNATIVES)]

    @cached_property
    def member_types(self) -> MemberTypes:
        objects = [each for each in self.alternatives if each.type == "object"]

        def types(key: str | None) -> ValueTypes:
            schemas = [each._declared.get(key, _others(each.node)) for each in objects]
            found = self._child({"anyOf": schemas}).alternatives
            strings = (text for each in found if each.type == "string" for text in each.constants)
            names = frozenset(each.type for each in found) or ANY_TYPES.others.names
            return ValueTypes(names, frozenset(strings))

        keys = {key for each in objects for key in each._declared}
        return MemberTypes({key: types(key) for key in keys}, types(None))

    @property
    def standalone(self) -> dict[str, Any]:
        """Return a part of an enforced schema with the definitions that it needs."""
        if self.node is self.root:
            return self.node
        names, unread = dict[str, str](), list[str]()

        def moved(part: Any) -> Any:
            checkpoint()
            if isinstance(part, list):
                return list(map(moved, part))
            if not isinstance(part, dict):
                return part
            if reference := _keyword(part, "$ref", str):
                if reference not in names:
                    names[reference] = str(len(names))
                    unread.append(reference)
                return {"$ref": f"#/$defs/{names[reference]}"}
            return {k: v if k == "enum" and type(v) is list else moved(v) for k, v in part.items()}

        top, root = moved(self.node), {k: v for k, v in self.root.items() if k != "$defs"}
        targets = (root if each == "#" else _resolve(self.root, each) for each in unread)
        definitions = {str(index): moved(target) for index, target in enumerate(targets)}
        return top | {"$defs": definitions} if definitions else dict(top)

    # The rest is for one of `alternatives`.

    @property
    def type(self) -> str:
        return str(self.node["type"])

    @property
    def constants(self) -> list[Any]:
        return list(_keyword(self.node, "enum", list))

    @property
    def patterns(self) -> list[str]:
        return [*self.node.get("patterns", ()), *filter(None, [self.node.get("pattern")])]

    @property
    def properties(self) -> list[Property]:
        required, declared = _keyword(self.node, "required", list), self._declared
        schemas = declared | {key: _others(self.node) for key in required if key not in declared}
        shapes = ((key, self._child(schema)) for key, schema in schemas.items())
        return [Property(key, each, key in required) for key, each in shapes if each.alternatives]

    @property
    def other_values(self) -> "Shape | None":
        """Return the shape of a mapping's values. An object that names its keys gets no others."""
        others = self._child(_others(self.node))
        return others if others.alternatives and not self.properties else None

    @property
    def items(self) -> tuple[list["Shape"], "Shape | None", int, int | None]:
        """Return an array's first items, its other items, and its least and greatest length."""
        node, others = self.node, self._child(self.node.get("items"))
        first = [self._child(each) for each in _keyword(node, "prefixItems", list)]
        lengths = _keyword(node, "minItems", int), node.get("maxItems")
        return first, others if others.alternatives else None, *lengths

    @property
    def _declared(self) -> Any:
        return _keyword(self.node, "properties", dict)

    def _child(self, schema: object) -> "Shape":
        return Shape(_as_node(schema), self.root)

    def _branches(self) -> Iterator[dict[str, Any]]:
        """Yield the schema without its references and unions. A cycle of those adds nothing."""
        unread = [(self.node, frozenset[str]())]
        for _ in range(_MOST_STEPS):
            if not unread:
                return
            checkpoint()
            node, followed = unread.pop()
            node = dict(node)
            if reference := str(node.pop("$ref", "")):
                target = None if reference in followed else _resolve(self.root, reference)
                unread.append((_both(node, target), followed | {reference}))
            elif parts := _keyword(node, "allOf", list):
                unread.append((_both(node | {"allOf": parts[1:]}, parts[0]), followed))
            elif union := next((k for k in ("anyOf", "oneOf") if _keyword(node, k, list)), None):
                branches = node.pop(union)[:_MOST_ALTERNATIVES]
                unread += ((_both(node, each), followed) for each in reversed(branches))
            else:
                yield {k: v for k, v in node.items() if k not in ("allOf", "$defs")}


def type_of(value: object) -> str:
    return _TYPES[type(value)]


def _as_node(schema: object) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else {"enum": []} if schema is False else {}


def _others(node: Mapping[str, Any]) -> Any:
    patterned = list(_keyword(node, "patternProperties", dict).values())
    return {"anyOf": patterned} if patterned else node.get("additionalProperties")


def _both(node: dict[str, Any], other: object) -> dict[str, Any]:
    """Merge two schemas. Where both have a keyword that is no collection, the second's holds."""
    other = _as_node(other)
    merged = node | other
    for name in ("allOf", "required"):
        if name in node and name in other:
            merged[name] = _keyword(node, name, list) + _keyword(other, name, list)
    if ours := _keyword(node, "properties", dict):
        theirs = _keyword(other, "properties", dict)
        shared = {key: {"allOf": [ours[key], theirs[key]]} for key in theirs if key in ours}
        merged["properties"] = ours | theirs | shared if theirs else ours
    if "pattern" in node and "pattern" in other:
        merged["patterns"] = [*_keyword(node, "patterns", list), node["pattern"]]
    return merged


def _resolve(root: object, reference: str) -> object:
    """Follow a JSON pointer. An anchor, an id or a broken pointer stands for any value."""
    start, *steps = unquote(reference).split("/")
    target = root if start == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _keyword(node: Mapping[str, Any], name: str, kind: type) -> Any:
    """Return an empty value in place of one of another kind. Only enforced schemas are checked."""
    value = node.get(name)
    return value if isinstance(value, kind) else kind()


def _by_type(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    named = _keyword(node, "type", list) or [_keyword(node, "type", str)]
    named = [*named, "null"] if node.get("nullable") is True else named
    if "const" in node:
        node["enum"] = [node.pop("const")]
    for kind in _TYPES.values():
        checkpoint()
        is_named = kind in named or named[0] == ""
        if isinstance(values := node.get("enum"), list):
            is_named |= kind == "integer" and "number" in named
            if is_named and (values := [each for each in values if type_of(each) == kind]):
                yield node | {"type": kind, "enum": values}
        elif is_named and not (kind == "integer" and named[0] == ""):
            yield node | {"type": kind}
