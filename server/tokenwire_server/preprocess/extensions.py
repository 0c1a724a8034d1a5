"""The operator's hooks on a request's text, its tokens and its output."""

import operator
from collections.abc import Callable, Container, Iterable, Sequence
from copy import deepcopy
from typing import Any, TypeVar

from tokenwire_backends import JobFailed
from tokenwire_backends.loading.references import import_reference
from tokenwire_server.core.errors import CallError, Reason, StartupError
from tokenwire_server.telemetry.logs import log_failure

T = TypeVar("T")

_HOOKS = ("on_input", "on_tokens", "on_output")


class Hooks:
    """The extensions in order. Each hook gets what the one before it returned."""

    def __init__(self, extensions: Sequence[tuple[str, Any]], classes: Container[str] = ()) -> None:
        self._extensions, self._classes = extensions, classes
        self.change_tokens = any(hasattr(found, "on_tokens") for _, found in extensions)
        self.see_output = any(hasattr(found, "on_output") for _, found in extensions)

    @classmethod
    def load(cls, references: Iterable[str]) -> "Hooks":
        extensions = [(reference, import_reference(reference)) for reference in references]
        for reference, extension in extensions:
            if not any(callable(getattr(extension, hook, None)) for hook in _HOOKS):
                raise StartupError(f"--extension {reference} has none of {', '.join(_HOOKS)}")
        return cls(extensions, {name for name, found in extensions if isinstance(found, type)})

    def for_request(self) -> "Hooks":
        """Give each class an instance of its own, so that its hooks can keep state."""
        return self._with_own(operator.call, self._extensions)

    def for_another_choice(self) -> "Hooks":
        """Copy each instance, with the state that the input has left in it."""
        return self._with_own(deepcopy, [e for e in self._extensions if hasattr(e[1], "on_output")])

    def on_input(self, text: str, role: str | None) -> str:
        return self._chain("on_input", _as_text, text, role)

    def on_tokens(self, ids: list[int]) -> list[int]:
        return self._chain("on_tokens", lambda result: list(map(operator.index, result)), ids)

    def on_output(self, text: str, *, last: bool) -> str:
        return self._chain("on_output", _as_text, text, last)

    def _with_own(self, make: Callable[[Any], Any], chain: Sequence[tuple[str, Any]]) -> "Hooks":
        own = [(n, _guarded(n, make, each) if n in self._classes else each) for n, each in chain]
        return Hooks(own, self._classes)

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
    result.encode()  # This refuses a lone surrogate, which the special-token guard relies on.
    return result
