"""Find the operator's loop and load its model, through a loader or the class that has the loop."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenwire_backends.errors import LoadError, first_line
from tokenwire_backends.loading.references import import_reference
from tokenwire_backends.python_generator.signatures import Function

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    loop: Function
    model: Any = None
    tokenizer: Any = None
    lay_out_chat: Callable[..., str] | None = None


class LoopSource:
    """A function, or a method whose class is made and then told to `load_model`."""

    def __init__(self, reference: str, loader: str | None) -> None:
        self._reference, self._found = reference, import_reference(reference)
        self._class = _class_of(reference)
        # This has the loop's parameters, and is the loop itself unless that needs an instance.
        self.loop = Function(partial(self._found, None) if self._class else self._found, reference)
        self._loader = Function(import_reference(loader), loader) if loader else None
        # These run at startup, and get the operator's settings that they name.
        self.setup = [self._loader] if self._loader else []
        if self._class:
            self.setup.append(Function(self._class, self._class.__name__))
            if not loader and (load_model := getattr(self._class, "load_model", None)):
                needs_instance = _is_method(self._class, "load_model")
                self.setup.append(
                    Function(partial(load_model, *[None] * needs_instance), "load_model")
                )

    def load(self, fallbacks: Mapping[str, Any], given: Mapping[str, Any]) -> Loaded:
        for function in self.setup:  # A missing argument should not wait for a long load.
            function.bind(fallbacks, given)
        run = partial(_run, fallbacks=fallbacks, given=given)
        if self._class:
            engine, loader = run(Function(self._class, self._class.__name__)), self._loader
            if not loader and hasattr(engine, "load_model"):
                loader = Function(engine.load_model, "load_model")
            loop = Function(partial(self._found, engine), self._reference)
            return _of_engine(loop, engine, run(loader) if loader else None)
        if not self._loader:
            return Loaded(self.loop)
        if _is_pair(result := run(self._loader)):
            return Loaded(self.loop, *result)
        if inspect.ismethod(self._found):
            return _of_engine(self.loop, self._found.__self__, result)
        raise LoadError("the loader must return (model, tokenizer); the tokenizer may be None")


def _run(function: Function, fallbacks: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
    offered = function.bind(fallbacks, given)
    try:
        return function.call(offered, given)
    except Exception as error:
        log.exception("the loader failed")
        raise LoadError(f"the loader raised {type(error).__name__}: {first_line(error)}") from error


def _of_engine(loop: Function, engine: Any, result: Any) -> Loaded:
    """Take what the engine holds, or else what its loader returned."""
    model, tokenizer = result if _is_pair(result) else (result, None)
    template = getattr(engine, "apply_chat_template", None)
    layout = template and partial(_lay_out, Function(template, "apply_chat_template"))
    return Loaded(
        loop, _part(engine, "model", model), _part(engine, "tokenizer", tokenizer), layout
    )


def _is_pair(result: object) -> bool:
    return isinstance(result, tuple) and len(result) == 2


def _class_of(reference: str) -> type | None:
    """Return the class, if the reference names a method that needs an instance of it."""
    module, _, path = reference.partition(":")
    outer, _, name = path.rpartition(".")
    owner = import_reference(f"{module}:{outer}") if outer else None
    return owner if isinstance(owner, type) and _is_method(owner, name) else None


def _is_method(owner: type, name: str) -> bool:
    found = inspect.getattr_static(owner, name, None)
    return inspect.isfunction(found) and "self" in list(inspect.signature(found).parameters)[:1]


def _part(engine: Any, name: str, default: Any) -> Any:
    """Return an attribute, or the result of a method of that name."""
    found = getattr(engine, name, None)
    found = found() if inspect.ismethod(found) else found
    return default if found is None else found


def _lay_out(
    template: Function, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool
) -> str:
    if not (add_generation_prompt or "add_generation_prompt" in template.names):
        raise ValueError("apply_chat_template always opens the assistant's turn")
    offered = {"add_generation_prompt": add_generation_prompt, "tokenize": False}
    if not isinstance(text := template.call({}, offered, messages), str):
        raise TypeError(f"apply_chat_template gave a {type(text).__name__}, and not text")
    return text
