"""A TOML file, one statement at a time.

`tomllib` tells the line of no value, and returns nothing of a file that has one mistake.
"""

import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

# Any line begins a statement, but for a blank one, a comment and the rest of an array of strings.
_STATEMENT = re.compile(r"""^(?![ \t]*(?:[#,\]]|$|(?:"[^"\n]*"|'[^'\n]*')(?![ \t]*[.=])))""", re.M)
# TOML has no block comments, but what follows an attempt at one is not meant to count.
_BLOCK_COMMENT = re.compile(r"""^[ \t]*(?:/\*|<!--|"{3}|'{3})""", re.M)


class Statement(NamedTuple):
    line: int
    text: str
    document: dict[str, Any]  # What the file would hold if this were all of its table.

    def value_at(self, *keys: str) -> Any:
        """Return `None` if the statement sets nothing there."""
        value: Any = self.document
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value


def valid_statements(text: str) -> Iterator[Statement]:
    """Yield each table header, and each key with its value, that is valid by itself."""
    line, header = 1, ""
    for part in _STATEMENT.split(_BLOCK_COMMENT.split(text)[0]):
        if is_header := part.lstrip().startswith("["):
            header = part
        with suppress(ValueError, RecursionError):
            yield Statement(line, part, tomllib.loads(part if is_header else header + part))
        line += part.count("\n")
