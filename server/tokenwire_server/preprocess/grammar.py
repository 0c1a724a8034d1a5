"""Compile a request's constraint and `tool_choice` into one grammar for the whole answer.

It is written in llguidance's Lark, the one form that our sampler and vLLM both take.
"""

import re
from collections.abc import Callable, Container, Mapping
from functools import partial

from llguidance import regex_to_lark

from tokenwire_backends.constraint import NO_FORCING
from tokenwire_backends.errors import ConstraintFailed
from tokenwire_server.constraints.check import AnswerSchemas
from tokenwire_server.constraints.constraint import ConstraintCompiler, GrammarConstraint
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, invalid
from tokenwire_server.core.types import Chat, ConstraintSpec, Request, Tool, given
from tokenwire_server.core.workers import wait_for
from tokenwire_server.formats.grammar import AnswerGrammar
from tokenwire_server.formats.lark import Lark
from tokenwire_server.formats.output import OutputFormat
from tokenwire_server.preprocess.json_fields import parse_object
from tokenwire_server.schemas.schema import Schema
from tokenwire_server.schemas.validator import SchemaFailed

# llguidance quotes the grammar under its message, and most of that is not the caller's.
_QUOTED_SOURCE = re.compile(r"\n\s*\d+ \|.*|<non-verbose/>", re.DOTALL)
_POSITION = re.compile(r"at \d+\(\d+\): ")
_UNENFORCEABLE = "Unimplemented keys:"
_ANY_ARGUMENTS = Schema("chat.tools", {}, is_arguments=True)


def read_schemas(request: Request) -> AnswerSchemas:
    """Return the JSON Schemas that the answer is held to."""
    if not request.constrained:
        return AnswerSchemas()
    text = None
    if request.constraint and (source := request.constraint.json_schema) is not None:
        field = "constraint.json_schema"
        text = Schema(field, parse_object(field, "{}" if source.strip() == "true" else source))
    tools = _enforced_tools(request)
    return AnswerSchemas(text, {tool.name: _arguments(field, tool) for field, tool in tools})


def compile_grammar(
    request: Request,
    schemas: AnswerSchemas,
    output: OutputFormat,
    compiler: ConstraintCompiler | None,
) -> GrammarConstraint | None:
    """Return the constraint, or raise an error that says which field is at fault and why."""
    if not has_grammar(request, output):
        return None
    assert compiler  # A model that cannot take a grammar has been refused one.
    chat, spec, field = request.chat or Chat(), request.constraint, constraint_field(request)
    partition = request.cache_partition
    compile_ = partial(_compile, compiler, partition)
    text = _text_rule(spec, compile_) if spec and not schemas.text else ""
    ending = NO_FORCING if spec and spec.lark_grammar is not None else ""

    def source(fields: Container[str]) -> str:
        """Write the grammar with only these fields' parts of it."""
        lark = Lark(output.marker_ids, "chat.tools" if schemas.tools else field, partition)
        tools = {n: s.root for n, s in schemas.tools.items() if s.field in fields}
        if spec and field in fields:
            grammar = AnswerGrammar(lark, output, tools)
            body = grammar.json(schemas.text.root) if schemas.text else text
            answer = grammar.text_or_calls(lark.rule(body), is_json=bool(schemas.text))
        elif spec or chat.must_call:
            one = chat.tool_choice.name is not None
            answer = AnswerGrammar(lark, output, tools).only_calls(one=one)
        else:
            tools = dict.fromkeys(output.tools, _ANY_ARGUMENTS.root) | tools
            answer = AnswerGrammar(lark, output, tools).free_text_and_calls()
        return lark.source(answer) + ending

    parts = [*([field] if spec else []), *(each.field for each in schemas.tools.values())]
    try:
        return compile_(field, source({*parts}), schemas.sources)
    except CallError as error:
        if parts and error.reason is not Reason.LIMIT_EXCEEDED:
            _blame_a_part(parts, lambda some: compile_(some[0], source({*some})))
        raise


def has_grammar(request: Request, output: OutputFormat) -> bool:
    return request.constrained or output.max_reasoning_tokens is not None


def _blame_a_part(suspects: list[str], compile_together: Callable[[list[str]], object]) -> None:
    """Raise the error of the first part that fails alone. Bisection keeps the workers few."""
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
    return "chat.tools" if request.constrained else "stopping.max_reasoning_tokens"


def refusal(field: str, failure: ConstraintFailed, *, positions: bool = False) -> CallError:
    cause = " ".join(_QUOTED_SOURCE.sub("", str(failure)).split())
    cause = cause.replace(_UNENFORCEABLE, "these keywords cannot be enforced:")
    cause = cause.partition(" Enable 'coerce_one_of'")[0]
    field = failure.schema if isinstance(failure, SchemaFailed) else field
    reason = Reason.LIMIT_EXCEEDED if failure.limit_exceeded else Reason.INVALID_FIELD
    return CallError(reason, cause if positions else _POSITION.sub("", cause), field=field)


def _text_rule(spec: ConstraintSpec, compile_: Callable[..., object]) -> str:
    """Return an expression for the right side of a rule."""
    if spec.regex is not None:
        return f"/{regex_to_lark(spec.regex, 'd')}/" if spec.regex else '""'
    if spec.choices:
        # This is one token of the grammar, however many choices there are.
        return f"/({'|'.join(map(_escape, spec.choices.values))})/"
    field, source = "constraint.lark_grammar", (spec.lark_grammar or "").removeprefix("\ufeff")
    if source.lstrip().startswith("{"):
        raise invalid(field, "is JSON; send a schema as json_schema")
    # It is compiled alone first, so that an error has the caller's line numbers, and so that no
    # brace in it can close the nested grammar.
    compile_(field, source + NO_FORCING, positions=True)
    return f"%lark {{\n{source}\n}}"


def _escape(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def _enforced_tools(request: Request) -> list[tuple[str, Tool]]:
    """Return each tool whose calls must match its schema, with the field of that schema."""
    chat = request.chat or Chat()
    enforces_all = chat.must_call or request.constraint
    chosen = [
        (f"chat.tools[{index}].parameters_json", tool)
        for index, tool in enumerate(chat.tools if chat.may_call else ())
        if chat.tool_choice.name in (None, tool.name) and (enforces_all or tool.strict)
    ]
    sources = "".join(tool.parameters_json for _, tool in chosen).encode()
    limits.check_size("chat.tools", sources, limits.CONSTRAINT_BYTES, "bytes of schemas")
    return chosen


def _arguments(field: str, tool: Tool) -> Schema:
    """The schema is parsed afresh, since the template's copy has its special text disguised."""
    schema = parse_object(field, tool.parameters_json or '{"additionalProperties": false}')
    return Schema(field, schema, is_arguments=True)


def _compile(
    compiler: ConstraintCompiler,
    partition: str,
    field: str,
    lark: str,
    schemas: Mapping[str, str] | None = None,
    *,
    positions: bool = False,
) -> GrammarConstraint:
    try:
        return compiler.compile(lark, wait_for, schemas, partition)
    except ConstraintFailed as failure:
        raise refusal(field, failure, positions=positions) from None
