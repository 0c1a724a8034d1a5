"""Call the operator's functions by the names of their parameters."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tokenwire_backends.errors import LoadError

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Function:
    def __init__(self, function: Callable[..., Any], reference: str) -> None:
        if not callable(function):
            raise LoadError(f"{reference} is a {type(function).__name__}; name a function")
        self._function = function
        self._reference = reference
        parameters = inspect.signature(function).parameters.values()
        self.names = {p.name for p in parameters if p.kind in _BY_NAME}
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        self._required = [
            p.name for p in parameters if p.default is p.empty and p.kind not in variadic
        ]

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.names

    def check_required(self, always_given: Collection[str]) -> None:
        for name in self._required:
            if name not in always_given:
                cure = f"give it a default, or set --engine-arg {name}=VALUE"
                raise LoadError(f"{self._reference} needs the argument `{name}`; {cure}")

    def call(self, offered: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
        """`offered` goes only to parameters of the same names; `given` to `**kwargs` too."""
        arguments = {name: value for name, value in offered.items() if name in self.names}
        return self._function(**arguments | {k: v for k, v in given.items() if self.takes(k)})
