"""Compile a request's constraint, or say which field is at fault and why."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends.runtime.constraints import NO_FORCING, Constraint, ConstraintCompiler
from tokenwire_server.constraint import lark
from tokenwire_server.constraint.schemas import narrow
from tokenwire_server.errors import invalid
from tokenwire_server.request import chats, limits
from tokenwire_server.request.json_fields import parse_object
from tokenwire_server.stream.answer import Markup

# llguidance quotes the grammar under its message, and most of that is not the caller's.
_QUOTED_SOURCE = re.compile(r"\n\s*\d+ \|.*|<non-verbose/>", re.DOTALL)
_POSITION = re.compile(r"at \d+\(\d+\): ")
_LARK_PARTS = 2000
_REGEX_CHARACTERS = 8192
_UNENFORCEABLE = "Unimplemented keys:"


def is_constrained(request: pb.GenerateRequest) -> bool:
    return request.HasField("constraint") or _must_call(request.chat)


def compile_constraint(
    request: pb.GenerateRequest, markup: Markup, compiler: ConstraintCompiler
) -> Constraint:
    for name in ("min_tokens", "suppress_eos"):
        if getattr(request.stopping, name):
            raise invalid(f"stopping.{name}", "cannot be set where a constraint decides the end")
    parts: dict[str, str] = {}  # Each expression, by the field that it came from.
    body = None
    if request.HasField("constraint"):
        if _must_call(request.chat):
            raise invalid("constraint", "is for text, but `tool_choice` leaves no room for any")
        field, body = _body(request.constraint, compiler)
        parts[field] = body
    tools = {}
    for field, name, arguments in _callable_tools(request.chat) if markup.tool_format else ():
        parts[field] = tools[name] = arguments
    one_call = request.chat.tool_choice.HasField("name")
    ending = NO_FORCING if request.constraint.HasField("lark_grammar") else ""
    with _blaming(next(iter(parts))):
        try:
            return compiler.compile(
                lark.whole_answer(body, tools, markup, one_call=one_call) + ending
            )
        except ValueError:
            for field, part in parts.items():
                with _blaming(field):
                    compiler.compile(f"start: {part}{ending}")
            raise


def _must_call(chat: pb.Chat) -> bool:
    return chat.tool_choice.HasField("name") or chat.tool_choice.mode == pb.TOOL_MODE_REQUIRED


def _body(constraint: pb.Constraint, compiler: ConstraintCompiler) -> tuple[str, str]:
    if not (kind := constraint.WhichOneof("kind")):
        raise invalid("constraint", "is empty; set json_schema, regex, choices or lark_grammar")
    field = f"constraint.{kind}"
    limits.check_size(field, constraint.SerializeToString(), limits.CONSTRAINT_BYTES, "bytes")
    match kind:
        case "json_schema":
            source = "{}" if constraint.json_schema.strip() == "true" else constraint.json_schema
            return field, lark.json_value(narrow(field, parse_object(field, source)))
        case "regex":
            limits.check_size(field, constraint.regex, _REGEX_CHARACTERS, "characters")
            if (len(constraint.regex) - len(constraint.regex.rstrip("\\"))) % 2:
                raise invalid(field, "ends in the middle of an escape")
            return field, lark.regex(constraint.regex)
        case "choices":
            if not constraint.choices.values:
                raise invalid(field, "is empty; send at least one value")
            return field, lark.one_of(constraint.choices.values)
    # Alone first, so that an error has the caller's line numbers and no brace can end the nest.
    grammar = constraint.lark_grammar.removeprefix("\ufeff")
    # Each may be one more level on llguidance's native stack.
    limits.check_size(field, re.findall(r"[:(\[{]", grammar), _LARK_PARTS, "colons and brackets")
    with _blaming(field, positions=True):
        if grammar.lstrip().startswith("{"):
            raise ValueError("is JSON; send a schema as json_schema")
        compiler.compile(grammar + NO_FORCING)
    return field, lark.nested(grammar)


def _callable_tools(chat: pb.Chat) -> Iterator[tuple[str, str, str]]:
    """The field, the name and the expression for the arguments of each."""
    chosen = [(i, t) for i, t in enumerate(chat.tools) if chat.tool_choice.name in ("", t.name)]
    sources = "".join(tool.parameters_json for _, tool in chosen).encode()
    limits.check_size("chat.tools", sources, limits.CONSTRAINT_BYTES, "bytes of schemas")
    for index, tool in chosen:
        field = f"chat.tools[{index}].parameters_json"
        schema = chats.parameters(chat, index) | {"type": "object"}
        if not tool.parameters_json:
            schema["additionalProperties"] = False
        yield field, tool.name, lark.json_value(narrow(field, schema), spaced=True)


@contextmanager
def _blaming(field: str, *, positions: bool = False) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        cause = " ".join(_QUOTED_SOURCE.sub("", str(error)).split())
        cause = cause.replace(_UNENFORCEABLE, "these keywords cannot be enforced:")
        cause = cause.partition(" Enable 'coerce_one_of'")[0]
        raise invalid(field, cause if positions else _POSITION.sub("", cause)) from error
