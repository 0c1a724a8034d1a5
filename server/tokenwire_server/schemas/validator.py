"""What a grammar worker checks of a finished answer: the JSON Schemas behind its grammar."""

import json
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from jsonschema_rs import Draft202012Validator, FancyRegexOptions, ValidationError

from tokenwire_backends.errors import ConstraintFailed

_MESSAGE_CHARACTERS = 512
# At its own limit a regex counts as not matching, which `not` would turn into a pass. The worker's
# limit on time stops it instead.
_NO_BACKTRACK_LIMIT = FancyRegexOptions(backtrack_limit=2**62)


class Violation(NamedTuple):
    schema: str  # This is the name under which the schema was given.
    path: str  # It is a JSON Pointer into the text's value.
    keyword: str
    message: str


class SchemaFailed(ConstraintFailed):
    """The validator cannot take a schema, or cannot reach a verdict with it."""

    schema = ""


class Validators:
    def __init__(self) -> None:
        self._by_name: dict[str, Draft202012Validator] = {}

    def load(self, schemas: Mapping[str, str]) -> None:
        for name, source in schemas.items():
            try:
                # Unless it is offline, it follows a `$ref` to the network and to files.
                validator = Draft202012Validator(
                    source, validate_formats=True, offline=True, pattern_options=_NO_BACKTRACK_LIMIT
                )
            except ValueError as error:
                raise _failure(name, str(error).partition("\n")[0]) from None
            self._by_name[name] = validator

    def validate(self, texts: Sequence[tuple[str, str]]) -> Violation | None:
        """Return the first violation. Each text comes with the name of its schema."""
        for name, text in texts:
            try:
                for value in _readings(text):
                    self._by_name[name].validate(value)
            except ValidationError as error:
                return _violation(name, error)
            except json.JSONDecodeError as error:
                return Violation(name, "", "type", f"it is not JSON: {error}")
            except (ArithmeticError, RecursionError, ValueError):
                message = "the answer passes the validator's limit on nesting or on an exponent"
                raise _failure(name, message, limit_exceeded=True) from None
        return None


def _readings(text: str) -> list[Any]:
    """Read the text both ways, since a parser may keep either value of a key that comes twice."""
    read = partial(json.loads, text, parse_float=Decimal, parse_int=_int)
    return [read(), read(object_pairs_hook=lambda pairs: dict(reversed(pairs)))]


def _int(digits: str) -> int | Decimal:
    """Python refuses to read a very long integer."""
    return int(digits) if len(digits) < 100 else Decimal(digits)


def _failure(name: str, message: str, *, limit_exceeded: bool = False) -> SchemaFailed:
    failure = SchemaFailed(message[:_MESSAGE_CHARACTERS], limit_exceeded)
    failure.schema = name
    return failure


def _violation(name: str, error: ValidationError) -> Violation:
    """Of a union, such as an optional value, report the only branch that has the value's type."""
    while branches := getattr(error.kind, "context", None):
        place = error.instance_path
        fitting = [
            errors[0]
            for errors in branches
            if errors
            and not any(e.kind.name == "type" and e.instance_path == place for e in errors)
        ]
        if len(fitting) != 1 or not all(branches):
            break
        [error] = fitting
    steps = (str(step).replace("~", "~0").replace("/", "~1") for step in error.instance_path)
    path = "".join(f"/{step}" for step in steps)
    return Violation(name, path, error.kind.name, error.message[:_MESSAGE_CHARACTERS])
