"""Combine a loaded backend with the operator's settings, and refuse those it would ignore."""

import hashlib
import json
import logging
from collections.abc import Container
from dataclasses import replace
from importlib.metadata import version
from math import inf
from pathlib import Path
from typing import Any

import jinja2

from tokenwire_backends import Capability, ModelInfo, Tokenizer
from tokenwire_backends.loading.fingerprint import fingerprint_adapter
from tokenwire_backends.options import refuse_generation_options
from tokenwire_backends.pooling import PoolingBackend
from tokenwire_server.api.grpc.requests import operator_defaults
from tokenwire_server.constraints.constraint import ConstraintCompiler
from tokenwire_server.core.errors import CallError, StartupError
from tokenwire_server.core.model import ServedModel, turn_end_ids
from tokenwire_server.core.types import given
from tokenwire_server.formats.registry import REASONING_FORMATS, TOOL_FORMATS
from tokenwire_server.preprocess import validation
from tokenwire_server.preprocess.chat.format import ChatFormat
from tokenwire_server.preprocess.chat.template import ChatTemplate, built_in, load_template
from tokenwire_server.preprocess.defaults import defaults_in_force
from tokenwire_server.preprocess.extensions import Hooks
from tokenwire_server.preprocess.pipeline import Preprocessor
from tokenwire_server.preprocess.pooling import PoolingPreprocessor
from tokenwire_server.settings import Settings, parse_pairs

log = logging.getLogger(__name__)

_FORMATS = (Capability.TOOLS, Capability.REASONING)


class ModelSetup:
    backend_name = ""  # This is set once the backend is chosen.

    def __init__(self, settings: Settings) -> None:
        """Read what needs no model now, so that a mistake is reported before a long load."""
        self._settings = settings
        self._template = load_template(settings.chat_template) if settings.chat_template else None
        for flag, name, known in (
            ("--tool-format", settings.tool_format, TOOL_FORMATS),
            ("--reasoning-format", settings.reasoning_format, REASONING_FORMATS),
        ):
            if name not in (names := ("auto", "none", *known)):
                raise StartupError(f"{flag} {name} is not known; use {', '.join(names)}")
        values = parse_pairs("--default", settings.default)
        self._defaults = operator_defaults(values, settings.stop)
        try:
            validation.check_stop_sequences("--stop", settings.stop)
        except CallError as error:
            raise StartupError(str(error)) from error
        self._check_defaults(inf)

    def preprocessor(self, backend: Any, hooks: Hooks) -> Preprocessor | PoolingPreprocessor:
        """Return the preprocessor for a loaded backend's kind of model."""
        if {Capability.EMBED, Capability.RERANK}.intersection(backend.facts.capabilities):
            return self._for_pooling(backend, hooks)
        return self.for_generation(backend.facts, backend.tokenizer, hooks)

    def _for_pooling(self, backend: PoolingBackend, hooks: Hooks) -> PoolingPreprocessor:
        settings, info = self._settings, backend.facts
        refuse_generation_options(settings)
        if hooks.change_tokens or hooks.see_output:
            raise StartupError(f"{settings.model} generates nothing; keep only the on_input hook")
        model = ServedModel(
            **self._identity(info, backend.tokenizer),
            capabilities=info.capabilities,
            fingerprint=_fingerprint(info, None),
            pooling=backend.pooling,
        )
        return PoolingPreprocessor(model, backend.pooling, backend.tokenizer, hooks)

    def for_generation(self, info: ModelInfo, tokenizer: Tokenizer, hooks: Hooks) -> Preprocessor:
        settings, gives_tokens = self._settings, Capability.TOKEN_IDS in info.capabilities
        chat = compiler = end_of_turn = None
        if template := self._template or _own_template(info.chat_template, info):
            tool_template = None if self._template else _own_template(info.tool_template, info)
            chosen = (settings.tool_format, settings.reasoning_format)
            names = chosen if gives_tokens else ("none", "none")
            chat = ChatFormat(template, tool_template, tokenizer.vocabulary.named_tokens, *names)
            end_of_turn = chat.end_of_turn(tokenizer, info.end_ids) if gives_tokens else None
        end_ids = turn_end_ids(info, end_of_turn)
        # A constrained answer needs a token to end with.
        if Capability.CONSTRAINTS in info.capabilities and end_ids:
            compiler = ConstraintCompiler(tokenizer, end_ids)
        derived = {
            Capability.CHAT: chat,
            Capability.TOOLS: chat and chat.tool_format,
            Capability.REASONING: chat and chat.reasoning_format,
            Capability.CONSTRAINTS: compiler,
            Capability.IMAGES: chat and gives_tokens and info.vision,
            Capability.SCORE: Capability.PROMPT_LOGPROBS in info.capabilities,
        }
        if settings.no_resume:
            derived |= dict.fromkeys((Capability.RESUME, Capability.EXACT_RESUME))
        present = {capability for capability, source in derived.items() if source}
        adapters = {name: fingerprint_adapter(Path(at)) for name, at in settings.adapters.items()}
        model = ServedModel(
            **self._identity(info, tokenizer),
            capabilities=frozenset(info.capabilities).difference(derived) | present,
            fingerprint=_fingerprint(info, chat),
            defaults=defaults_in_force(self._defaults, info),
            operator_defaults=self._defaults,
            max_tokens_cap=settings.max_tokens,
            auto_seed=not settings.no_auto_seed,
            template_hash=template.hash if template else "",
            template_variables=chat.variables if chat else frozenset(),
            tool_format=chat.tool_format if chat else "",
            reasoning_format=chat.reasoning_format if chat else "",
            end_of_turn=end_of_turn,
            adapter_fingerprints=adapters,
            earlier_fingerprints=_earlier_fingerprints(info, chat),
        )
        self._check_defaults(model.vocab_size)
        self._check_settings(model, hooks)
        return Preprocessor(model, tokenizer, chat, compiler, hooks, info.vision)

    def _identity(self, info: ModelInfo, tokenizer: Tokenizer) -> dict[str, Any]:
        return {
            "name": self._settings.model_name,
            "backend_name": self.backend_name,
            "info": info,
            "vocabulary": tokenizer.vocabulary,
            "versions": {"tokenwire": version("tokenwire"), **info.versions},
            "max_queue": self._settings.queue_length(info.max_concurrent),
        }

    def _check_defaults(self, vocab_size: float) -> None:
        try:
            validation.check_options(self._defaults, vocab_size)
        except CallError as error:
            raise StartupError(f"--default {error}") from error

    def _check_settings(self, model: ServedModel, hooks: Hooks) -> None:
        settings, backend = self._settings, f"{model.backend_name} backend"
        for capability, field in validation.option_needs(self._defaults):
            if capability not in model.capabilities:
                raise StartupError(f"--default {field}: this {backend} cannot take it")
        defaulted = given(self._defaults.sampling) | given(self._defaults.stopping)
        defaulted |= {"max_tokens": settings.max_tokens} if settings.max_tokens else {}
        for name in sorted(model.info.needed_options - defaulted.keys()):
            hint = f"give it a default, or set --default {name}=VALUE"
            raise StartupError(f"{settings.model} needs the argument `{name}`; {hint}")
        for name, soft_tokens in model.info.adapters.items():
            if soft_tokens > model.info.context_length - 4:
                raise StartupError(f"the adapter {name} fills the context; raise --context-length")
        # Only a backend that takes the rendered text can leave a message open.
        if settings.chat_template and Capability.CONTINUE_FINAL_MESSAGE not in model.capabilities:
            raise StartupError(f"this {backend} lays out messages itself; drop --chat-template")
        for flag, chosen, in_use in (
            ("--tool-format", settings.tool_format, model.tool_format),
            ("--reasoning-format", settings.reasoning_format, model.reasoning_format),
        ):
            if chosen not in ("auto", "none", in_use):
                raise StartupError(f"{flag} needs a chat template and a backend that gives tokens")
        if hooks.change_tokens and not model.gives_tokens:
            raise StartupError(f"the {backend} takes text; drop the on_tokens hook")


def _fingerprint(
    info: ModelInfo, chat: ChatFormat | None, formats: Container[str] = _FORMATS
) -> str:
    """Cover all that decides how a conversation is written, and how its answer is read."""
    parts = [info.fingerprint + info.tensor_fingerprint]
    if info.config_overrides:
        parts.append(json.dumps(info.config_overrides, sort_keys=True))
    if chat:
        names = {Capability.TOOLS: chat.tool_format, Capability.REASONING: chat.reasoning_format}
        parts += chat.template_hashes
        parts += (name if name and kind in formats else "none" for kind, name in names.items())
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def _earlier_fingerprints(info: ModelInfo, chat: ChatFormat | None) -> dict[str, frozenset[str]]:
    """Earlier releases hashed no override or single tensor, and may not have known a format."""
    info = replace(info, tensor_fingerprint="", config_overrides={})
    subsets = map(frozenset[str], ((), _FORMATS[:1], _FORMATS[1:], _FORMATS))
    return {_fingerprint(info, chat, formats): formats for formats in subsets}


def _own_template(source: str | None, info: ModelInfo) -> ChatTemplate | None:
    try:
        return (
            (built_in(source) or ChatTemplate(source, info.template_functions)) if source else None
        )
    except jinja2.TemplateSyntaxError as error:
        cause = f"line {error.lineno} of the model's chat template does not compile"
        log.warning("chat is off: %s (%s); set --chat-template", cause, error.message)
        return None
