"""A caller's JSON Schema, as a graph for the grammar and as a text for the validator."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.schemas import dialects, graph
from tokenwire_server.schemas.builder import Builder
from tokenwire_server.schemas.dialects import Json

_NO_PARAMETERS = {"type": ["object"], "properties": {}}


class Schema:
    """An enforced schema. One that is malformed, or that nothing satisfies, raises `CallError`."""

    def __init__(self, field: str, parsed: Json, *, is_arguments: bool = False) -> None:
        with stack_limit(field):
            unwrapped = as_arguments(parsed) if is_arguments else dialects.unwrap(parsed)
            normal = dialects.normalize(field, unwrapped)
            if is_arguments and {k: v for k, v in normal.items() if v != []} == _NO_PARAMETERS:
                normal = normal | {"additionalProperties": False}
            builder = Builder(field, normal)
            while builder.fill_level():
                pass
        graph.prune(field, builder.root)
        self.field, self.root = field, builder.root
        self.source = json.dumps(normal, ensure_ascii=False, separators=(",", ":"))


def as_arguments(parsed: Json) -> Json:
    """A tool's arguments are an object, whatever type their schema gives them."""
    return dialects.unwrap(parsed) | {"type": "object", "nullable": False}


@contextmanager
def stack_limit(field: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        message = "its references are nested more deeply than the limit of the server's stack"
        raise CallError(Reason.LIMIT_EXCEEDED, message, field=field) from None
