"""Find what a reference points to. Nothing is ever fetched or read from a file."""

import re
from typing import Any
from urllib.parse import unquote, urljoin

from jsonschema_specifications import REGISTRY as META_SCHEMAS

from tokenwire_server.core.errors import invalid

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependencies")
_LITERALS = ("const", "enum", "default", "examples")
_DEFAULT_BASE = "https://schema.invalid/"  # Only a scheme with a hierarchy joins relative ids.


class References:
    """An index of a schema's ids and anchors. Unlike `referencing`, it takes malformed parts."""

    def __init__(self, field: str, root: dict[str, Any]) -> None:
        self._field, self._root = field, root
        self._bases: dict[int, str] = {}
        self._named: dict[tuple[str, str], Any] = {}  # The key is a URI and an anchor, if any.
        self._add_document(root, _DEFAULT_BASE)

    def target(self, node: dict[str, Any], keyword: str) -> Any:
        """Resolve the node's `$ref`, `$dynamicRef` or `$recursiveRef`."""
        reference, root_base = node[keyword], self._bases[id(self._root)]
        address, _, fragment = reference.partition("#")
        uri, fragment = _join(self._bases.get(id(node), root_base), address), unquote(fragment)
        if (uri, "") not in self._named:
            if uri not in META_SCHEMAS:
                message = f"the $ref {reference} is remote; put its target under $defs"
                raise invalid(self._field, message)
            self._add_document(META_SCHEMAS.contents(uri), uri)
        target = self._find(uri, fragment)
        # Generators put an id on each subschema, and still mean their pointers to start at the top.
        if target is None and not address:
            target = self._find(root_base, fragment)
        if target is None:
            raise invalid(self._field, f"the target of the $ref {reference} does not exist")
        return target if keyword == "$ref" else self._outermost(target, fragment)

    def _outermost(self, target: Any, name: str) -> Any:
        """A dynamic reference goes to the first anchor of its name on the way from the top."""
        keyword, value = ("$dynamicAnchor", name) if name else ("$recursiveAnchor", True)
        anchors = {
            uri: node
            for (uri, anchor), node in self._named.items()
            if anchor == name and node.get(keyword) == value
        }
        if len(anchors) < 2 or not any(node is target for node in anchors.values()):
            return target
        if (root_base := self._bases[id(self._root)]) not in anchors:
            raise invalid(self._field, f"several subschemas have one {keyword}; use $ref")
        return anchors[root_base]

    def _find(self, uri: str, fragment: str) -> Any:
        if not fragment.startswith("/"):
            return self._named.get((uri, fragment))
        node = self._named[uri, ""]
        for step in fragment.split("/")[1:]:
            if isinstance(node, list) and re.fullmatch("[0-9]{1,9}", step):
                node = node[int(step)] if int(step) < len(node) else None
            elif isinstance(node, dict):
                node = node.get(step.replace("~1", "/").replace("~0", "~"))
            else:
                return None
        return node

    def _add_document(self, document: Any, uri: str) -> None:
        is_old = re.search("draft-0[34]", str(document.get("$schema")))
        self._named[uri, ""] = document
        self._index(document, uri, "id" if is_old else "$id")

    def _index(self, node: Any, base: str, id_keyword: str) -> None:
        if isinstance(node, list):
            for item in node:
                self._index(item, base, id_keyword)
        if not isinstance(node, dict):
            return
        # The other draft's keyword names a subschema too, but does not move the base.
        for keyword in ("$id" if id_keyword == "id" else "id", id_keyword):
            if isinstance(name := node.get(keyword), str):
                address, _, anchor = name.partition("#")
                self._named.setdefault((uri := _join(base, address), ""), node)
                self._named.setdefault((uri, anchor), node)
                base = uri if keyword == id_keyword else base
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(name := node.get(keyword), str):
                self._named.setdefault((base, name), node)
        self._bases[id(node)] = base
        for key, value in node.items():
            if key in _NAMED_SCHEMAS and isinstance(value, dict):
                self._index(list(value.values()), base, id_keyword)
            elif key not in _LITERALS and isinstance(value, dict | list):
                self._index(value, base, id_keyword)


def _join(base: str, address: str) -> str:
    try:
        return urljoin(base, address)
    except ValueError:  # It is no URI, and can still serve as a name.
        return address
