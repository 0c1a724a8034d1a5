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
        self.required = [
            p.name for p in parameters if p.default is p.empty and p.kind not in variadic
        ]

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.names

    def bind(self, fallbacks: Mapping[str, Any], coming: Collection[str]) -> dict[str, Any]:
        """Return the `fallbacks` that the function has no default of its own for.

        Raise `LoadError` if a required argument is in neither `fallbacks` nor `coming`.
        """
        for name in self.required:
            if name not in fallbacks and name not in coming:
                flag = (
                    "--loader" if name in ("model", "tokenizer") else f"--engine-arg {name}=VALUE"
                )
                hint = f"give it a default, or set {flag}"
                raise LoadError(f"{self._reference} needs the argument `{name}`; {hint}")
        return {name: value for name, value in fallbacks.items() if name in self.required}

    def call(self, offered: Mapping[str, Any], given: Mapping[str, Any], *first: Any) -> Any:
        """Call the function. `offered` fills only named parameters, and `given` `**kwargs` too."""
        arguments = {name: value for name, value in offered.items() if name in self.names}
        return self._function(
            *first, **arguments | {k: v for k, v in given.items() if self.takes(k)}
        )
