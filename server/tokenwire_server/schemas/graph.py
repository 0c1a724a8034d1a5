"""Prune the graph of an enforced schema, and write any node of it as a schema with `$defs`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from tokenwire_server.core.errors import invalid
from tokenwire_server.core.workers import checkpoint
from tokenwire_server.schemas.dialects import Json, Subschema

_DEEPEST = 16  # llguidance's JSON parser allows 128 levels, and a subschema takes up to four.
_SHORT_CHARACTERS = 256


def prune(field: str, root: Subschema) -> Subschema:
    """Replace each node that no finite value satisfies with `false`, or refuse such a root.

    llguidance would let an answer enter such a node, from which there is no way out.
    """
    nodes, parents = list(_reachable(root)), defaultdict(list)
    for node in nodes:
        for child in _children(node):
            parents[id(child)].append(node)
    possible, unsure = {id(True)}, nodes.copy()
    while unsure:
        checkpoint()
        if id(node := unsure.pop()) not in possible:
            needs = (id(child) in possible for _, child in _needs(node))
            if any(needs) if "anyOf" in node else all(needs):
                possible.add(id(node))
                unsure += parents[id(node)]
    if id(root) not in possible:
        raise invalid(field, _why_not(root, possible))

    def simplest(node: Subschema) -> Subschema:
        if isinstance(node, dict) and len(node.get("anyOf", ())) == 1:
            node = node["anyOf"][0]
        return id(node) in possible and node

    for node in nodes:
        if "anyOf" in node:
            node["anyOf"] = list({id(b): b for b in node["anyOf"] if id(b) in possible}.values())
    for node in nodes:
        node |= _mapped(node, simplest)
    return simplest(root)


def write(root: Subschema) -> Json:
    """Return a schema that stands alone. Its top level is never a reference."""
    if isinstance(root, bool):
        return {} if root else {"enum": []}
    uses = Counter(id(child) for node in _reachable(root) for child in _children(node))
    addresses, targets = {id(root): "#"}, list[Json]()

    def inline(node: Json, depth: int) -> Json:
        checkpoint()
        return _mapped(node, lambda child: subschema(child, depth + 1))

    def subschema(node: Subschema, depth: int) -> Subschema:
        if isinstance(node, bool):
            return node
        if id(node) not in addresses:
            if (uses[id(node)] == 1 and depth < _DEEPEST) or _is_short(node):
                return inline(node, depth)
            addresses[id(node)] = f"#/$defs/d{len(targets)}"
            targets.append(node)
        return {"$ref": addresses[id(node)]}

    top = inline(root, 0)
    definitions = {f"d{index}": inline(node, 0) for index, node in enumerate(targets)}
    return top | {"$defs": definitions} if definitions else top


def _is_short(node: Json) -> bool:
    return (
        not any(isinstance(c, dict) for c in _children(node)) and len(str(node)) < _SHORT_CHARACTERS
    )


def _mapped(node: Json, convert: Callable[[Subschema], Subschema]) -> Json:
    copy = dict(node)
    for keyword, value in node.items():
        if keyword in ("items", "additionalProperties"):
            copy[keyword] = convert(value)
        elif keyword in ("anyOf", "prefixItems"):
            copy[keyword] = list(map(convert, value))
        elif keyword in ("properties", "patternProperties"):
            copy[keyword] = {name: convert(member) for name, member in value.items()}
    return copy


def _children(node: Json) -> Iterator[Subschema]:
    for keyword, value in node.items():
        if keyword in ("items", "additionalProperties"):
            yield value
        elif keyword in ("anyOf", "prefixItems"):
            yield from value
        elif keyword in ("properties", "patternProperties"):
            yield from value.values()


def _reachable(root: Subschema) -> Iterator[Json]:
    nodes, seen = [root], {id(root)}
    for node in nodes:
        if isinstance(node, dict):
            yield node
            fresh = {id(child): child for child in _children(node) if id(child) not in seen}
            seen.update(fresh)
            nodes += fresh.values()


def _needs(node: Json) -> list[tuple[str, Subschema]]:
    """Return a union's branches, or what the smallest value holds, each with its path."""
    if "anyOf" in node:
        return [("", branch) for branch in node["anyOf"]]
    if node["type"] == "object":
        return [(f"/{name}", node["properties"][name]) for name in node["required"]]
    items = [*node.get("prefixItems", ()), node.get("items", True)][: node.get("minItems", 0)]
    return [(f"/{index}", item) for index, item in enumerate(items)]


def _why_not(node: Subschema, possible: set[int]) -> str:
    path, seen = "", set()
    while isinstance(node, dict) and _needs(node):
        if id(node) in seen:
            return f"can never end: the value at {path} must hold another like it"
        seen.add(id(node))
        step, node = next(need for need in _needs(node) if id(need[1]) not in possible)
        path += step
    return f"no value satisfies it at {path}" if path else "no value satisfies it"
