"""Rewrite a schema of any draft, or of OpenAPI, in draft 2020-12 with no annotations.

The result is well formed, its keywords keep their order, and each `$ref` in it is `#` or a key of
its `$defs`.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, invalid
from tokenwire_server.core.workers import raise_if_cancelled
from tokenwire_server.schemas import regex_syntax
from tokenwire_server.schemas.references import References

Json: TypeAlias = dict[str, Any]
Subschema: TypeAlias = Json | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# Each of these keywords says nothing about values of another type.
KEYWORDS_OF = {
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": (
        *("prefixItems", "items", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains"),
    ),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
        *("required", "propertyNames", "minProperties", "maxProperties"),
        *("dependentRequired", "dependentSchemas"),
    ),
}
TYPE_OF = {keyword: kind for kind, keywords in KEYWORDS_OF.items() for keyword in keywords}

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "dependentSchemas")
_SINGLES = (
    *("not", "if", "then", "else", "items", "unevaluatedItems", "contains", "propertyNames"),
    *("additionalProperties", "unevaluatedProperties"),
)
_KEYWORDS = {"type", "const", "enum", *TYPE_OF, *_REFERENCES, *_LISTS, *_SINGLES}
# A schema that names a draft has none of the keywords that came later. `const` counts even in draft
# 4, as do the keywords beside a `$ref`, since their authors mean them.
_AFTER_DRAFT_7 = (
    *("dependentRequired", "dependentSchemas", "minContains", "maxContains", "prefixItems"),
    *("unevaluatedItems", "unevaluatedProperties", "$recursiveRef", "$dynamicRef"),
)
_LATER_KEYWORDS = {
    "draft-04": ("contains", "propertyNames", "if", "then", "else", *_AFTER_DRAFT_7),
    "draft-06": ("if", "then", "else", *_AFTER_DRAFT_7),
    "draft-07": _AFTER_DRAFT_7,
    "2019-09": ("prefixItems", "$dynamicRef"),
}
# OpenAI's `response_format` and the definition of a tool hold their schema under one of these.
_WRAPPED = ("json_schema", "schema", "function", "parameters", "input_schema")
_BESIDE_WRAPPED = {"type", "name", "description", "strict"}
_UUID_FORMATS = tuple(f"uuid{version}" for version in range(1, 9))


def unwrap(schema: Json) -> Json:
    """A wrapper has no keyword of its own, so it would let any value pass."""
    for key in _WRAPPED:
        is_alone = schema.keys() - _BESIDE_WRAPPED == {key} and isinstance(schema[key], dict)
        if is_alone and schema.get("type") in (None, "json_schema", "function"):
            return unwrap(schema[key])
    return {"type": "object"} if schema == {"type": "json_object"} else schema


def normalize(field: str, schema: Json, *, skips_malformed: bool = False) -> Json:
    """Return the schema in one dialect, or raise `CallError` with the place that is malformed.

    A schema that is not enforced may have malformed keywords, which then say nothing.
    """
    return _Normalizer(field, schema, skips_malformed).run()


class _Normalizer:
    def __init__(self, field: str, root: Json, skips_malformed: bool) -> None:
        self._field, self._root, self._references = field, root, References(field, root)
        self._skips_malformed = skips_malformed
        draft = str(root.get("$schema"))
        self._ignored = next((each for name, each in _LATER_KEYWORDS.items() if name in draft), ())
        self._done: dict[int, Json] = {}
        self._addresses = {id(root): "#"}
        self._targets: list[tuple[Any, str]] = []

    def run(self) -> Json:
        root = self._subschema(self._root, "#")
        assert isinstance(root, dict)
        # The list grows meanwhile, so a long chain of references needs no deep recursion.
        targets = {f"d{n}": self._subschema(*target) for n, target in enumerate(self._targets)}
        if not self._skips_malformed:
            limits.check_size(self._field, self._done, limits.SUBSCHEMAS, "subschemas")
        return root | {"$defs": targets} if targets else root

    def _subschema(self, node: Any, path: str) -> Subschema:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            with self._tolerance():
                raise self._malformed(path, "a schema", node)
            return True
        if id(node) not in self._done:
            raise_if_cancelled()
            self._done[id(node)] = self._rewrite(node, path)
        return self._done[id(node)]

    def _rewrite(self, node: Json, path: str) -> Json:
        result: Json = {}
        types = list(TYPES)
        with self._tolerance():
            types = self._types(node.get("type", "any"), f"{path}/type")
        # A keyword that is of no use to any of the types may be malformed, and has been allowed.
        kinds = {None, *("number" if each == "integer" else each for each in types)}
        known = {keyword: value for keyword, value in node.items() if keyword not in self._ignored}
        for keyword, value in _modernized(known).items():
            with self._tolerance():
                if keyword in _REFERENCES:
                    self._expect(str, "a string", value, f"{path}/{keyword}")
                    address = self._address(self._references.target(node, keyword), value)
                    _add(result, "$ref", address)
                elif keyword == "type":
                    _add(result, *(("type", types) if types else ("enum", [])))
                elif keyword in _LISTS and value == []:
                    if keyword in ("anyOf", "oneOf"):
                        _add(result, "enum", [])
                elif keyword in _KEYWORDS and TYPE_OF.get(keyword) in kinds:
                    _add(result, keyword, self._value(keyword, value, f"{path}/{keyword}"))
        if (name := result.get("format")) in _UUID_FORMATS:  # Pydantic names the version.
            result["format"] = "uuid"
            if "pattern" not in result:
                result["pattern"] = f"^.{{14}}{name[-1]}.{{4}}[89abAB].{{16}}$"
        return _or_null(result) if node.get("nullable") is True else result

    @contextmanager
    def _tolerance(self) -> Iterator[None]:
        try:
            yield
        except CallError as error:
            if not (self._skips_malformed and error.reason is Reason.INVALID_FIELD):
                raise

    def _value(self, keyword: str, value: Any, path: str) -> Any:
        if keyword == "propertyNames":
            value = self._as_keys(value)
        if keyword in _SINGLES:
            return self._subschema(value, path)
        if keyword in _LISTS:
            members = enumerate(self._expect(list, "an array", value, path))
            return [self._subschema(member, f"{path}/{index}") for index, member in members]
        if keyword == "patternProperties":
            merged: dict[str, list[Subschema]] = {}
            for pattern, member in self._map(self._subschema, value, path).items():
                merged.setdefault(self._pattern(pattern, path), []).append(member)
            return {key: {"allOf": each} if each[1:] else each[0] for key, each in merged.items()}
        if keyword in _MAPS:
            return self._map(self._subschema, value, path)
        if keyword == "dependentRequired":
            return self._map(self._names, value, path)
        if keyword == "required":
            return self._names(value, path)
        if keyword == "pattern":
            return self._pattern(self._expect(str, "a string", value, path), path)
        if keyword == "format":
            return self._expect(str, "a string", value, path)
        if keyword == "enum":
            return self._expect(list, "an array", value, path)
        if keyword == "uniqueItems":
            return self._expect(bool, "true or false", value, path)
        return value if keyword == "const" else self._number(keyword, value, path)

    def _number(self, keyword: str, value: Any, path: str) -> float:
        if type(value) not in (int, float):
            raise self._malformed(path, "a number", value)
        if keyword == "multipleOf" and not value:
            raise self._malformed(path, "a number other than 0", value)
        if TYPE_OF[keyword] == "number":
            number: float = abs(value) if keyword == "multipleOf" else value
            return number
        if value < 0 or value % 1:
            raise self._malformed(path, "a whole number", value)
        return min(int(value), 2**63 - 1)

    def _types(self, value: Any, path: str) -> list[str]:
        names = value if isinstance(value, list) else [value]
        if "any" in names:
            return list(TYPES)
        if unknown := [name for name in names if name not in TYPES]:
            raise self._malformed(path, f"one of {', '.join(TYPES)}", unknown[0])
        return list(dict.fromkeys(names))

    def _names(self, value: Any, path: str) -> list[str]:
        if not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
            raise self._malformed(path, "an array of strings", value)
        return list(dict.fromkeys(value))

    def _map(self, convert: Callable[[Any, str], Any], value: Any, path: str) -> Json:
        members = self._expect(dict, "an object", value, path).items()
        return {name: convert(member, f"{path}/{name}") for name, member in members}

    def _pattern(self, pattern: str, path: str) -> str:
        try:
            return regex_syntax.write(regex_syntax.parse(pattern))
        except (ValueError, RecursionError) as error:
            raise invalid(self._field, f"{path} has a malformed regex: {error}") from None

    def _as_keys(self, names: Any) -> Any:
        """Pydantic describes the keys of a `dict[IntEnum, T]` as numbers, which no key can be."""
        is_reference = isinstance(names, dict) and isinstance(names.get("$ref"), str)
        target = self._references.target(names, "$ref") if is_reference else names
        values = target.get("enum") if isinstance(target, dict) else None
        if values and isinstance(values, list) and all(type(v) in (int, float) for v in values):
            return {"enum": list(map(json.dumps, values))}
        return names

    def _address(self, target: Any, reference: str) -> str:
        if id(target) not in self._addresses:
            self._addresses[id(target)] = f"#/$defs/d{len(self._targets)}"
            self._targets.append((target, reference))
        return self._addresses[id(target)]

    def _expect(self, kind: type, description: str, value: Any, path: str) -> Any:
        if not isinstance(value, kind):
            raise self._malformed(path, description, value)
        return value

    def _malformed(self, path: str, description: str, value: Any) -> CallError:
        shown = json.dumps(value, ensure_ascii=False)
        return invalid(self._field, f"{path} must be {description}, and is {shown:.80}")


def _add(node: Json, keyword: str, value: Any) -> None:
    """Two keywords can have one translation."""
    if keyword == "allOf":
        node[keyword] = [*node.get(keyword, ()), *value]
    elif keyword in node:
        _add(node, "allOf", [{keyword: value}])
    else:
        node[keyword] = value


def _modernized(node: Json) -> Json:
    """Replace the keywords of drafts 3 to 7 and OpenAPI's `discriminator`, and return the node."""
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    if isinstance(dependencies := node.get("dependencies"), dict):
        for name, needs in dependencies.items():
            keyword = "dependentRequired" if isinstance(needs, list | str) else "dependentSchemas"
            if isinstance(others := node.get(keyword, {}), dict):
                node[keyword] = others | {name: [needs] if isinstance(needs, str) else needs}
    if isinstance(node.get("required"), bool):
        del node["required"]
    required = []
    if isinstance(properties := node.get("properties"), dict):
        members = ((name, each) for name, each in properties.items() if isinstance(each, dict))
        required = [name for name, each in members if each.get("required") is True]
    # The branches of a `oneOf` overlap while their tag may be left out.
    if "oneOf" in node and isinstance(discriminator := node.get("discriminator"), dict):
        required += [tag] if isinstance(tag := discriminator.get("propertyName"), str) else []
    if required and isinstance(others := node.get("required", []), list):
        node["required"] = others + required
    return node


def _or_null(node: Json) -> Json:
    if node.keys() - TYPE_OF.keys() != {"type"}:
        return {"anyOf": [node, {"type": ["null"]}]}
    return node | {"type": list(dict.fromkeys([*node["type"], "null"]))}
