"""The operator's hooks on a request's text, its tokens and its output."""

import asyncio
import operator
from collections.abc import Callable, Container, Iterable, Sequence
from copy import copy, deepcopy
from functools import partial
from typing import Any, TypeVar

from tokenwire_backends import JobFailed
from tokenwire_backends.loading.references import import_reference
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, StartupError
from tokenwire_server.core.workers import current_tenant
from tokenwire_server.preprocess.hook_threads import HookThreads
from tokenwire_server.telemetry.logs import log_failure

T = TypeVar("T")

_HOOKS = ("on_input", "on_tokens", "on_output")


class Hooks:
    """The extensions in order. Each hook gets what the one before it returned.

    All but `on_output` block, and are for a request's worker thread.
    """

    def __init__(self, extensions: Sequence[tuple[str, Any]], classes: Container[str] = ()) -> None:
        self._extensions, self._classes = extensions, classes
        self._threads, self._tenant = HookThreads(), current_tenant()
        self.see_input, self.change_tokens, self.see_output = (
            any(hasattr(found, hook) for _, found in extensions) for hook in _HOOKS
        )

    @classmethod
    def load(cls, references: Iterable[str]) -> "Hooks":
        extensions = [(reference, import_reference(reference)) for reference in references]
        for reference, extension in extensions:
            if not any(callable(getattr(extension, hook, None)) for hook in _HOOKS):
                raise StartupError(f"--extension {reference} has none of {', '.join(_HOOKS)}")
        return cls(extensions, {name for name, found in extensions if isinstance(found, type)})

    def for_request(self) -> "Hooks":
        """Give each class an instance of its own, so that its hooks can keep state."""
        hooks = copy(self)
        hooks._tenant = current_tenant()
        return hooks._with_own(operator.call, self._extensions)

    def for_another_choice(self) -> "Hooks":
        """Copy each instance, with the state that the input has left in it."""
        chain = [each for each in self._extensions if hasattr(each[1], "on_output")]
        return self._with_own(deepcopy, chain)

    def on_input(self, text: str, role: str | None) -> str:
        return self._run(self._chain, "on_input", _as_text, text, role) if self.see_input else text

    def on_tokens(self, ids: list[int]) -> list[int]:
        return self._run(self._chain, "on_tokens", _as_ids, ids) if self.change_tokens else ids

    def replay_output(self, text: str, *, last: bool) -> None:
        if self.see_output:
            self._run(self._chain, "on_output", _as_text, text, last)

    async def on_output(self, text: str, *, last: bool) -> str:
        call = partial(self._chain, "on_output", _as_text, text, last)
        try:
            async with asyncio.timeout(limits.HOOK_SECONDS):
                return await self._threads.run_output(call, self._tenant)
        except TimeoutError:
            raise _too_slow() from None

    def _with_own(self, make: Callable[[Any], Any], chain: Sequence[tuple[str, Any]]) -> "Hooks":
        if not self._classes:
            return self
        hooks = copy(self)
        hooks._extensions = [
            (name, self._run(_guarded, name, make, each) if name in self._classes else each)
            for name, each in chain
        ]
        return hooks

    def _run(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return self._threads.run_input(partial(function, *arguments), self._tenant)
        except TimeoutError:
            raise _too_slow() from None

    def _chain(self, name: str, check: Callable[[Any], T], value: T, *context: object) -> T:
        for reference, extension in self._extensions:
            if hook := getattr(extension, name, None):
                value = _guarded(reference, check, _guarded(reference, hook, value, *context))
        return value


def _guarded(reference: str, function: Callable[..., T], *arguments: object) -> T:
    try:
        return function(*arguments)
    except BaseException as error:  # Even a `CancelledError` is the hook's own on this thread.
        log_failure(f"the extension {reference}", error)
        message = "an extension failed; see the server's log"
        raise CallError(Reason.EXTENSION_FAILED, message) from error


def _too_slow() -> CallError:
    message = f"an extension took more than the limit of {limits.HOOK_SECONDS} s"
    return CallError(Reason.EXTENSION_FAILED, message, limit=limits.HOOK_SECONDS)


def _as_ids(result: Iterable[Any]) -> list[int]:
    return list(map(operator.index, result))


def _as_text(result: object) -> str:
    if not isinstance(result, str):
        raise JobFailed(f"the hook returned {type(result).__name__}, not str")
    result.encode()  # This refuses a lone surrogate, which the special-token guard relies on.
    return result
