"""Read a constraint in each form that OpenAI, Anthropic, vLLM, llama-server, Ollama or TGI has."""

from collections.abc import Iterator
from typing import TypeAlias

from tokenwire_server.api.http import gbnf
from tokenwire_server.api.http.fields import Fields
from tokenwire_server.core import limits
from tokenwire_server.core.errors import invalid
from tokenwire_server.core.types import Choices, ConstraintSpec

# Each constraint comes with the path of the field that holds it.
Constraints: TypeAlias = Iterator[tuple[str, ConstraintSpec]]

_ANY_OBJECT = ConstraintSpec(json_schema='{"type": "object"}')
_SCHEMA_FIELDS = ("json_schema", "schema", "value")
_TYPING_KEYWORDS = frozenset({"type", "const", "enum", "$ref", "allOf", "anyOf", "oneOf"})


def of_body(body: Fields) -> Constraints:
    """Yield those that every route takes."""
    nested = body.object("structured_outputs")
    for fields, prefix in ((nested, ""), (body, "guided_")):
        yield from _schema(fields, f"{prefix}json")
        yield from _regex(fields, f"{prefix}regex")
        yield from _grammar(fields, f"{prefix}grammar")
        if (values := fields.take(name := f"{prefix}choice", list[str])) is not None:
            yield fields.path_of(name), ConstraintSpec(choices=Choices(values))
        fields.refuse(f"{prefix}whitespace_pattern", "is not supported")
    nested.refuse("disable_any_whitespace", "is not supported")
    nested.refuse("structural_tag", "is not supported; use strict tools")
    if nested.take("json_object", bool):
        yield nested.path_of("json_object"), _ANY_OBJECT
    yield from _regex(body, "regex")
    for name, any_object in (("json_schema", {}), ("format", "json")):
        body.discard(name, "")
        if body.discard(name, any_object):
            yield body.path_of(name), _ANY_OBJECT
        yield from _schema(body, name)
    body.discard("grammar", "")
    if isinstance(body.peek("grammar"), dict):
        yield from of_format(body.object("grammar"))
    yield from _grammar(body, "grammar")
    yield from of_format(body.object("response_format"))
    yield from of_format(body.object("output_format"))


def of_format(form: Fields) -> Constraints:
    """Read `{"type": "json_schema", ...}` and its kin. A schema needs no `type` beside it."""
    holds = next((name for name in _SCHEMA_FIELDS if name in form), None)
    implied = "json_schema" if holds else None if form.names() else "text"
    kind = form.word("type", "text", "json_object", "json_schema", "json", "regex", default=implied)
    read_schema = _object_schema if kind == "json_object" else _schema
    if kind == "text":
        if holds:
            raise invalid(form.path_of(holds), "cannot be set with the type text")
    elif kind == "regex":
        yield form.path_of("value"), ConstraintSpec(regex=form.need("value", str))
    elif "json_schema" not in (kind, holds):
        yield from read_schema(form, holds) if holds else [(form.path, _ANY_OBJECT)]
    else:
        # OpenAI's chats and TGI wrap the schema in an object, with its name.
        form = form.object(holds) if holds and holds != "schema" else form
        form.take("strict", bool)  # Every schema is enforced.
        if "schema" not in form:
            raise invalid(form.path_of("schema"), "is required")
        yield from read_schema(form, "schema")


def _object_schema(fields: Fields, name: str) -> Constraints:
    """Read a schema that stands for an object, unless it gives its value another type."""
    if fields.discard(name, {}, "{}", True):
        yield fields.path_of(name), _ANY_OBJECT
    elif isinstance(schema := fields.peek(name), dict) and _TYPING_KEYWORDS.isdisjoint(schema):
        schema["type"] = "object"
    yield from _schema(fields, name)


def _schema(fields: Fields, name: str) -> Constraints:
    if (schema := fields.json(name)) is not None:
        yield fields.path_of(name), ConstraintSpec(json_schema=schema)


def _regex(fields: Fields, name: str) -> Constraints:
    if (regex := fields.take(name, str)) is not None:
        yield fields.path_of(name), ConstraintSpec(regex=regex)


def _grammar(fields: Fields, name: str) -> Constraints:
    if (source := fields.take(name, str)) is None:
        return
    limits.check_size(path := fields.path_of(name), source, limits.CONSTRAINT_BYTES, "characters")
    try:
        lark = gbnf.to_lark(source) if gbnf.is_gbnf(source) else source
    except ValueError as error:
        raise invalid(path, f"is not valid GBNF: {error}") from None
    yield path, ConstraintSpec(lark_grammar=lark)
