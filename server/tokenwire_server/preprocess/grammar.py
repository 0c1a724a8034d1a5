"""Compile a request's constraint and `tool_choice` into one grammar for the whole answer.

It is written in llguidance's Lark, the one form that our sampler and vLLM both take.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from tokenwire_backends.errors import ConstraintFailed
from tokenwire_backends.grammar.constraint import Constraint, ConstraintCompiler
from tokenwire_backends.grammar.matcher import NO_FORCING
from tokenwire_backends.grammar.validator import SchemaFailed
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, invalid
from tokenwire_server.core.types import Chat, ConstraintSpec, Request, Tool, ToolMode, given
from tokenwire_server.core.workers import wait_for
from tokenwire_server.formats.base import Grammar, OutputFormat
from tokenwire_server.preprocess.json_fields import parse_object
from tokenwire_server.schemas.check import AnswerSchemas
from tokenwire_server.schemas.schema import Schema

# llguidance quotes the grammar under its message, and most of that is not the caller's.
_QUOTED_SOURCE = re.compile(r"\n\s*\d+ \|.*|<non-verbose/>", re.DOTALL)
_POSITION = re.compile(r"at \d+\(\d+\): ")
_UNENFORCEABLE = "Unimplemented keys:"


def read_schemas(request: Request) -> AnswerSchemas:
    """Return the JSON Schemas that the answer is held to."""
    if not request.constrained:
        return AnswerSchemas()
    text = None
    if request.constraint and (source := request.constraint.json_schema) is not None:
        field = "constraint.json_schema"
        text = Schema(field, parse_object(field, "{}" if source.strip() == "true" else source))
    tools = _callable_tools(request.chat or Chat())
    return AnswerSchemas(text, {tool.name: _arguments(field, tool) for field, tool in tools})


def compile_grammar(
    request: Request,
    schemas: AnswerSchemas,
    output: OutputFormat,
    compiler: ConstraintCompiler | None,
) -> Constraint | None:
    """Return the constraint, or raise an error that says which field is at fault and why."""
    if not request.constrained:
        return None
    assert compiler  # Validation has refused a constraint on a model that cannot take one.
    chat, spec = request.chat or Chat(), request.constraint
    rules, parts = {"start": "answer"}, {}  # `parts` holds each expression by its field.
    if spec:
        field, parts[field] = _body(spec, schemas.text, compiler)
        rules |= {"answer": "body", "body": parts[field]}
    tools = {}
    for name, schema in schemas.tools.items():
        parts[schema.field] = tools[name] = _json_value(schema.enforced, space=" ")
    grammar = Grammar(rules, tools, chat.tool_choice.name is not None, output.marker_ids)
    for each in output.formats:
        each.constrain(grammar)
    # The first line is how vLLM tells Lark from GBNF.
    source = "%llguidance {}\n" + "".join(f"{name}: {rule}\n" for name, rule in rules.items())
    ending = NO_FORCING if spec and spec.lark_grammar is not None else ""
    try:
        return _compile(constraint_field(request), source + ending, compiler, schemas.sources)
    except CallError as error:
        if error.reason is not Reason.LIMIT_EXCEEDED:
            _blame_a_part(parts, ending, compiler)
        raise


def _blame_a_part(parts: dict[str, str], ending: str, compiler: ConstraintCompiler) -> None:
    """Raise the error of the first part that fails alone. Bisection keeps the workers few."""

    def compile_together(fields: list[str]) -> None:
        _compile(fields[0], f"start: {' '.join(parts[each] for each in fields)}{ending}", compiler)

    suspects = list(parts)
    while half := len(suspects) // 2:
        try:
            compile_together(suspects[:half])
            suspects = suspects[half:]
        except CallError:
            suspects = suspects[:half]
    compile_together(suspects)


def constraint_field(request: Request) -> str:
    """Name the field that stands for a request's whole grammar."""
    if request.constraint:
        return f"constraint.{next(iter(given(request.constraint)))}"
    return "chat.tools"


def refusal(field: str, failure: ConstraintFailed, *, positions: bool = False) -> CallError:
    cause = " ".join(_QUOTED_SOURCE.sub("", str(failure)).split())
    cause = cause.replace(_UNENFORCEABLE, "these keywords cannot be enforced:")
    cause = cause.partition(" Enable 'coerce_one_of'")[0]
    field = failure.schema if isinstance(failure, SchemaFailed) else field
    reason = Reason.LIMIT_EXCEEDED if failure.limit_exceeded else Reason.INVALID_FIELD
    return CallError(reason, cause if positions else _POSITION.sub("", cause), field=field)


def could_start_with(spec: ConstraintSpec | None, text: str) -> bool:
    """Tell whether a constrained answer might start with a marker's text. JSON never does."""
    if spec and spec.choices:
        return any(text in value for value in spec.choices.values)
    return spec is not None and spec.json_schema is None


def _body(
    spec: ConstraintSpec, schema: Schema | None, compiler: ConstraintCompiler
) -> tuple[str, str]:
    """Return the constraint's field, and an expression for the right side of a rule."""
    if schema:
        return schema.field, _json_value(schema.enforced, space="")
    if spec.regex is not None:
        return "constraint.regex", f"/{regex_to_lark(spec.regex, 'd')}/" if spec.regex else '""'
    if spec.choices:
        # This is one token of the grammar, however many choices there are.
        return "constraint.choices", f"/({'|'.join(map(_escape, spec.choices.values))})/"
    field, source = "constraint.lark_grammar", (spec.lark_grammar or "").removeprefix("\ufeff")
    if source.lstrip().startswith("{"):
        raise invalid(field, "is JSON; send a schema as json_schema")
    # It is compiled alone first, so that an error has the caller's line numbers, and so that no
    # brace in it can close the nested grammar.
    _compile(field, source + NO_FORCING, compiler, positions=True)
    return field, f"%lark {{\n{source}\n}}"


def _escape(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def _callable_tools(chat: Chat) -> list[tuple[str, Tool]]:
    """Return each tool that the answer may call, with the field of its schema."""
    chosen = [
        (f"chat.tools[{index}].parameters_json", tool)
        for index, tool in enumerate(chat.tools)
        if chat.tool_choice.name in (None, tool.name) and chat.tool_choice.mode is not ToolMode.NONE
    ]
    sources = "".join(tool.parameters_json for _, tool in chosen).encode()
    limits.check_size("chat.tools", sources, limits.CONSTRAINT_BYTES, "bytes of schemas")
    return chosen


def _arguments(field: str, tool: Tool) -> Schema:
    """The schema is parsed afresh, since the template's copy has its special text disguised."""
    schema = parse_object(field, tool.parameters_json or '{"additionalProperties": false}')
    return Schema(field, schema, is_object=True)


def _json_value(schema: dict[str, Any], space: str) -> str:
    """Allow no free whitespace, in which a model can go on for ever."""
    layout = {
        "whitespace_flexible": False,
        "item_separator": f",{space}",
        "key_separator": f":{space}",
        # With \u, an extra key could spell a declared one and escape its schema.
        "json_allowed_escapes": 'nrbtf\\"',
    }
    return f"%json {json.dumps({**schema, 'x-guidance': layout}, ensure_ascii=False)}"


def _compile(
    field: str,
    lark: str,
    compiler: ConstraintCompiler,
    schemas: Mapping[str, str] | None = None,
    *,
    positions: bool = False,
) -> Constraint:
    try:
        return compiler.compile(lark, wait_for, schemas)
    except ConstraintFailed as failure:
        raise refusal(field, failure, positions=positions) from None
