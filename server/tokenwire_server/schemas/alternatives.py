"""Multiply out a schema's `$ref`, `allOf`, unions and conditions into flat alternatives."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.workers import raise_if_cancelled
from tokenwire_server.schemas import conditions, domains
from tokenwire_server.schemas.dialects import TYPE_OF, Json, Subschema
from tokenwire_server.schemas.domains import ANY, EMPTY, Domain

# A condition is left to the validator if it would take more alternatives than this, or more
# properties in all of them, or once conditions have taken that many steps.
_MAX_CASES, _MAX_PROPERTIES, _MAX_CONDITION_STEPS = 64, 512, 10_000
_MAX_EXCLUSIVE_BRANCHES = 16
_PER_STEP = 32  # A step covers this many values or parts.
_NO_OBJECT = ~domains.of_keywords({"type": ["object"]})


class Condition(NamedTuple):
    schema: Subschema
    holds: bool


class Alternative(NamedTuple):
    """A value of the domain that satisfies each part's keywords for its type."""

    domain: Domain = ANY
    parts: tuple[Json, ...] = ()  # Their order is that of an object's properties.
    conditions: tuple[Condition, ...] = ()
    lists_keys: bool = False  # The schema has `properties`, and not only in its conditions.


_ANYTHING = Alternative()


class Expander:
    """An expander for one schema. Its caches go by identity, and so hold on to their keys."""

    def __init__(self, field: str, root: Json) -> None:
        self._field, self._steps, self._condition_steps = field, 0, 0
        self._targets = {f"#/$defs/{k}": v for k, v in root.get("$defs", {}).items()} | {"#": root}
        self._expanded: dict[int, tuple[Json, list[Alternative]]] = {}
        self._domains: dict[int, tuple[Json, Domain]] = {}
        self._negations: dict[int, tuple[Json, Json]] = {}

    def alternatives(self, schemas: Iterable[Subschema]) -> list[Alternative]:
        """Return the ways to satisfy all the schemas. None has conditions left."""
        product = self._product(map(self._expand, schemas))
        return [case for each in product for case in self._cases(each)]

    def resolve(self, schema: Subschema) -> Subschema:
        """See through a schema that is only a reference."""
        seen = set()
        while isinstance(schema, dict) and schema.keys() - {"$defs"} == {"$ref"}:
            if id(schema) in seen:
                return False
            seen.add(id(schema))
            schema = self._targets[schema["$ref"]]
        return schema

    def spend(self, steps: int) -> None:
        raise_if_cancelled()
        self._steps += steps
        if self._steps > (limit := limits.SCHEMA_STEPS):
            message = f"multiplying it out passes the limit of {limit} steps"
            raise CallError(Reason.LIMIT_EXCEEDED, message, field=self._field, limit=limit)

    def _expand(self, node: Subschema) -> list[Alternative]:
        if isinstance(node, bool):
            return [_ANYTHING] if node else []
        if id(node) not in self._expanded:
            self._expanded[id(node)] = (node, [])  # A schema that is its own branch adds nothing.
            self._expanded[id(node)] = (node, self._product(self._factors(node)))
        return self._expanded[id(node)][1]

    def _factors(self, node: Json) -> list[list[Alternative]]:
        """Properties are written in the order in which the schema first names them."""
        factors: list[list[Alternative]] = []
        places = []
        for keyword, value in node.items():
            if keyword in ("properties", "additionalProperties"):
                places.append(len(factors))
            elif keyword == "$ref":
                factors.append(self._expand(self._targets[value]))
            elif keyword == "allOf":
                factors += map(self._expand, value)
            elif keyword in ("anyOf", "oneOf"):
                factors.append(self._union(value, exclusive=keyword == "oneOf"))
        pending = [Condition(each, True) for each in conditions.implications(node)]
        if "not" in node:
            pending.append(Condition(node["not"], False))
        parts = () if TYPE_OF.keys().isdisjoint(node) else (node,)
        own = Alternative(self._own_domain(node), parts, tuple(pending))
        if own != _ANYTHING:
            factors.insert(min(places, default=0), [own] if own.domain else [])
        return factors

    def _union(self, branches: Sequence[Subschema], *, exclusive: bool) -> list[Alternative]:
        union: list[Alternative] = []
        for index, branch in enumerate(branches):
            members = self._expand(branch)
            self.spend(len(members))
            if exclusive and len(branches) <= _MAX_EXCLUSIVE_BRANCHES:
                others = [Condition(other, False) for n, other in enumerate(branches) if n != index]
                members = [m._replace(conditions=(*m.conditions, *others)) for m in members]
            union += members
        return list({id(member): member for member in union}.values())

    def _product(self, factors: Iterable[list[Alternative]]) -> list[Alternative]:
        product = [_ANYTHING]
        for factor in factors:
            if len(product) == 1 and product[0] is _ANYTHING:
                product = factor
                continue
            longest, pairs = max(len(product), len(factor)), list[Alternative]()
            for left in product:
                pairs += filter(None, (self._both(left, right) for right in factor))
                if len(pairs) > max(limit := limits.ALTERNATIVES, longest):
                    message = f"an allOf passes the limit of {limit} combinations of its branches"
                    raise CallError(Reason.LIMIT_EXCEEDED, message, field=self._field, limit=limit)
            product = pairs
        return product

    def _both(self, left: Alternative, right: Alternative) -> Alternative | None:
        self.spend(1 + (min(left.domain.size, right.domain.size) + len(left.parts)) // _PER_STEP)
        domain, held = left.domain & right.domain, set(map(id, left.parts))
        parts = (*left.parts, *(part for part in right.parts if id(part) not in held))
        # Parts that have already been joined were compared then.
        new = parts[len(left.parts) :] if len(left.parts) > 1 else parts
        if left.parts and right.parts and "object" in domain.types and self._clash(parts, new):
            domain &= _NO_OBJECT
        pending = right.conditions + left.conditions
        return Alternative(domain, parts, pending, left.lists_keys) if domain else None

    def _clash(self, parts: Sequence[Json], new: Sequence[Json]) -> bool:
        """Tell whether the new parts contradict a required property, such as a union's tag."""
        names = {name for part in parts for name in part.get("required", ())}
        if all("additionalProperties" not in part for part in new):
            names &= {n for p in new for n in (*p.get("required", ()), *p.get("properties", ()))}
        for name in names:
            raise_if_cancelled()
            domain = ANY
            for part in parts:
                others = "patternProperties" in part or part.get("additionalProperties", True)
                if (schema := part.get("properties", {}).get(name, others)) is not True:
                    domain &= self._domain(schema)
            if not domain:
                return True
        return False

    def _domain(self, node: Subschema) -> Domain:
        """Return a bound on the node's values that needs no look at what they hold."""
        if isinstance(node, bool):
            return ANY if node else EMPTY
        if id(node) not in self._domains:
            self._domains[id(node)] = (node, ANY)
            domain = self._own_domain(node)
            for member in (*node.get("allOf", ()), self._targets.get(node.get("$ref", ""), True)):
                domain &= self._domain(member)
            self._domains[id(node)] = (node, domain)
        return self._domains[id(node)][1]

    def _own_domain(self, node: Json) -> Domain:
        domain, negated = domains.of_keywords(node), self.resolve(node.get("not", False))
        if negated is True:
            return EMPTY
        if negated is not False and negated.keys() <= domains.KEYWORDS:
            return domain & ~domains.of_keywords(negated)
        return domain

    def _cases(self, alternative: Alternative) -> list[Alternative]:
        """Split an alternative by its conditions, as far as the grammar stays small."""
        width = sum(len(part.get("properties", ())) for part in alternative.parts)
        room = max(min(_MAX_CASES, _MAX_PROPERTIES // max(width, 1)), 2)
        done: list[Alternative] = []
        todo = [alternative._replace(lists_keys=width > 0)]
        while todo:
            case = todo.pop()
            if not case.conditions or self._condition_steps > _MAX_CONDITION_STEPS:
                done.append(_without_conditions(case, len(case.conditions)))
                continue
            rest, before = case._replace(conditions=case.conditions[1:]), self._steps
            split = self._split(rest, case.conditions[0])
            self._condition_steps += self._steps - before + 1
            fits = len(done) + len(todo) + len(split) <= room
            todo += reversed(split) if fits else [_without_conditions(case, 1)]
        return done

    def _split(self, case: Alternative, condition: Condition) -> list[Alternative]:
        schema = self.resolve(condition.schema)
        if not condition.holds:
            if not any(self._both(case, each) for each in self._expand(schema)):
                return [case]
            if isinstance(schema, bool):
                return []
            if id(schema) not in self._negations:
                self._negations[id(schema)] = (schema, conditions.negation(schema))
            schema = self._negations[id(schema)][1]
        split = list(filter(None, (self._both(case, each) for each in self._expand(schema))))
        return [case] if case in split else split


def _without_conditions(case: Alternative, count: int) -> Alternative:
    """Leave the first conditions to the validator. The keys that they name must stay writable."""
    names_keys = any(each.holds for each in case.conditions[:count])
    lists_keys = case.lists_keys and not names_keys
    return case._replace(conditions=case.conditions[count:], lists_keys=lists_keys)
