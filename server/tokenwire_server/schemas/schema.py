"""A caller's JSON Schema, in the form for the grammar and in the form for the validator."""

import json

from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.schemas import dialects, enforced, graph
from tokenwire_server.schemas.dialects import Json


class Schema:
    """It blocks, and raises `CallError` for a schema that is malformed or that nothing satisfies.

    `enforced` is for llguidance's `%json`. `source` is the JSON text that the validator gets.
    """

    def __init__(self, field: str, parsed: Json, *, is_object: bool = False) -> None:
        """A tool's arguments are an object, whatever type their schema gives them."""
        self.field, parsed = field, dialects.unwrap(parsed)
        if is_object:
            parsed = parsed | {"type": "object", "nullable": False}
        try:
            normal = dialects.normalize(field, parsed)
            root = graph.prune(field, enforced.build(field, normal))
        except RecursionError:
            message = "its references are nested more deeply than the limit of the server's stack"
            raise CallError(Reason.LIMIT_EXCEEDED, message, field=field) from None
        self.source = json.dumps(normal, ensure_ascii=False, separators=(",", ":"))
        self.enforced = graph.write(root)
