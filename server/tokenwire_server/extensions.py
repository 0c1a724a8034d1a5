"""The operator's hooks on a request's text, its tokens and its output."""

import operator
from collections.abc import Callable, Container, Iterable
from copy import deepcopy
from typing import Any, TypeVar

from tokenwire_backends import JobFailed
from tokenwire_backends.loading.references import import_reference
from tokenwire_server.errors import CallError, Reason, StartupError
from tokenwire_server.telemetry.logs import log_failure

T = TypeVar("T")

_HOOKS = ("on_input", "on_tokens", "on_output")


class Extensions:
    def __init__(self, references: Iterable[str] = ()) -> None:
        self._extensions = [(reference, import_reference(reference)) for reference in references]
        for reference, extension in self._extensions:
            if not any(callable(getattr(extension, hook, None)) for hook in _HOOKS):
                raise StartupError(f"--extension {reference} has none of {', '.join(_HOOKS)}")
        self._classes = {name for name, found in self._extensions if isinstance(found, type)}
        self.change_tokens = any(hasattr(found, "on_tokens") for _, found in self._extensions)

    def for_request(self) -> "Hooks":
        """A class gets an instance for each request, so that its hooks can keep state."""
        extensions = [
            (reference, _guarded(reference, found) if reference in self._classes else found)
            for reference, found in self._extensions
        ]
        return Hooks(extensions, self._classes)


class Hooks:
    """One request's hooks. Each gets what the one before it returned."""

    def __init__(self, extensions: list[tuple[str, Any]], instances: Container[str]) -> None:
        """`instances` names those that are this request's own."""
        self._extensions, self._instances = extensions, instances
        self.see_output = any(hasattr(found, "on_output") for _, found in extensions)

    def for_another_choice(self) -> "Hooks":
        """An instance is copied, with the state that the input has left in it."""
        extensions = [
            (name, _guarded(name, deepcopy, found) if name in self._instances else found)
            for name, found in self._extensions
            if hasattr(found, "on_output")
        ]
        return Hooks(extensions, self._instances)

    def on_input(self, text: str, role: str | None) -> str:
        return self._chain("on_input", _as_text, text, role)

    def on_tokens(self, ids: list[int]) -> list[int]:
        return self._chain("on_tokens", lambda result: list(map(operator.index, result)), ids)

    def on_output(self, text: str, *, last: bool) -> str:
        return self._chain("on_output", _as_text, text, last)

    def _chain(self, name: str, check: Callable[[Any], T], value: T, *context: object) -> T:
        for reference, extension in self._extensions:
            if hook := getattr(extension, name, None):
                value = _guarded(reference, check, _guarded(reference, hook, value, *context))
        return value


def _guarded(reference: str, function: Callable[..., T], *arguments: object) -> T:
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        log_failure(f"the extension {reference}", error)
        message = "an extension failed; see the server's log"
        raise CallError(Reason.EXTENSION_FAILED, message) from error


def _as_text(result: object) -> str:
    if not isinstance(result, str):
        raise JobFailed(f"the hook returned {type(result).__name__}, not str")
    result.encode()  # Refuses a lone surrogate, on whose absence the special-token guard relies.
    return result
