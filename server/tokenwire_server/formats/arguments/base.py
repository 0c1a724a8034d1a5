"""What each way to write arguments must be able to do."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

from tokenwire_server.formats.lark import Lark
from tokenwire_server.formats.reader import Emit, Reader, Reading
from tokenwire_server.schemas.graph import Object, Union
from tokenwire_server.schemas.outline import Outline

dumps = partial(json.dumps, ensure_ascii=False)


class Arguments(Protocol):
    @property
    def needs_types(self) -> bool:
        """Tell whether only a value's schema shows if it is a string."""
        return False

    @property
    def literals(self) -> tuple[str, ...]:
        """These texts hold all the markers."""

    def write(self, arguments: Mapping[str, Any]) -> str: ...

    def read(self, reader: Reader, outline: Outline, emit: Emit) -> Reading[None]:
        """Emit the arguments as JSON while they arrive, or raise `Malformed`."""

    def rule(self, lark: Lark, arguments: Union) -> str:
        """Return an expression for the arguments. It may allow more than their schema does."""


def objects(arguments: Union) -> list[Object]:
    return [each for each in arguments.branches if isinstance(each, Object)]
