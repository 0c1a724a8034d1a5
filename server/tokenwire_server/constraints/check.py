"""Check a finished answer against the schemas of its request."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from tokenwire_server.constraints.constraint import GrammarConstraint
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.types import Delta, FinishReason
from tokenwire_server.schemas.schema import Schema
from tokenwire_server.schemas.validator import Violation

_PATH_CHARACTERS = 128


@dataclass(frozen=True)
class AnswerSchemas:
    """`text` holds for an answer that is not calls, and each of `tools` for the calls of one."""

    text: Schema | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)

    @property
    def sources(self) -> dict[str, str]:
        """Give each schema by its field, for the grammar's worker."""
        return {each.field: each.source for each in (self.text, *self.tools.values()) if each}


class AnswerCheck:
    """The check of one choice, which sees its deltas after postprocessing and before any hook."""

    def __init__(self, schemas: AnswerSchemas, constraint: GrammarConstraint | None) -> None:
        self._text_field = schemas.text and schemas.text.field
        self._tool_fields = {name: schema.field for name, schema in schemas.tools.items()}
        self._constraint = constraint
        self._text: list[str] = []
        self._calls: dict[int, tuple[str, list[str]]] = {}

    def feed(self, delta: Delta) -> Future[Violation | None] | None:
        """Start the validator if the model ends its answer here. It may raise `SchemaFailed`."""
        if self._text_field:
            self._text.append(delta.text)
        for call in delta.tool_calls:
            self._calls.setdefault(call.index, (call.name, []))[1].append(call.arguments)
            if call.withdrawn:
                del self._calls[call.index]
        reason, texts = delta.ending and delta.ending.reason, []
        if reason is FinishReason.EOS and self._text_field:
            texts = [(self._text_field, "".join(self._text))]
        elif reason is FinishReason.TOOL_CALLS:
            fields = self._tool_fields
            texts = [
                (fields[n], "".join(parts)) for n, parts in self._calls.values() if n in fields
            ]
        return self._constraint.validate(texts) if texts and self._constraint else None


def violated(violation: Violation, choice: int) -> CallError:
    path, keyword = violation.path[:_PATH_CHARACTERS], violation.keyword
    message = f"the answer breaks {keyword} at {path or 'its top level'}: {violation.message}"
    return CallError(
        Reason.SCHEMA_VIOLATED,
        message,
        field=violation.schema,
        instance_path=path,
        keyword=keyword,
        choice=choice,
    )
