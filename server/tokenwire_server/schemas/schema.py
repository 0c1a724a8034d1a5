"""A caller's JSON Schema, in the form for the grammar and in the form for the validator."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.schemas import dialects, enforced, graph
from tokenwire_server.schemas.dialects import Json, Subschema


class Property(NamedTuple):
    name: str
    required: bool
    schema: Json


class Properties(NamedTuple):
    named: list[Property]  # They are in the order in which the grammar has them.
    additional: Json | None  # It is the schema of any other key's value, if there may be one.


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
            self._root = graph.prune(field, enforced.build(field, normal))
        except RecursionError:
            message = "its references are nested more deeply than the limit of the server's stack"
            raise CallError(Reason.LIMIT_EXCEEDED, message, field=field) from None
        self.source = json.dumps(normal, ensure_ascii=False, separators=(",", ":"))
        self.enforced = graph.write(self._root)

    def properties(self) -> Properties:
        """Describe each property of an object alone, with an enforced schema that has its `$defs`.

        Of a union of objects, it gives what any branch allows. What ties properties together, and
        the names of additional ones, are then left to the validator.
        """
        objects = [node for node in _branches(self._root) if node["type"] == "object"]
        named = []
        for name in dict.fromkeys(name for node in objects for name in node["properties"]):
            if (
                schema := _either(node["properties"].get(name, False) for node in objects)
            ) is not None:
                named.append(Property(name, all(name in o["required"] for o in objects), schema))
        by_pattern = [
            each for node in objects for each in node.get("patternProperties", {}).values()
        ]
        others = [node["additionalProperties"] for node in objects]
        return Properties(named, _either(by_pattern + others))


def _branches(node: Subschema) -> list[Json]:
    return [] if isinstance(node, bool) else node.get("anyOf", [node])


def _either(nodes: Iterable[Subschema]) -> Json | None:
    branches: dict[int, Json] = {}
    for node in nodes:
        if node is True:
            return {}
        branches |= {id(branch): branch for branch in _branches(node)}
    members = list(branches.values())
    return graph.write({"anyOf": members} if members[1:] else members[0]) if members else None
