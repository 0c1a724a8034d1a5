"""The loaded model as callers see it: the backend's facts together with the operator's settings."""

import hashlib
import logging
from importlib.metadata import version
from math import inf

import jinja2

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import Backend, Tokenizer
from tokenwire_backends.runtime.constraints import ConstraintCompiler
from tokenwire_server.errors import CallError, Reason, StartupError
from tokenwire_server.extensions import Extensions
from tokenwire_server.prompt.builder import PromptBuilder
from tokenwire_server.prompt.chat_format import ChatFormat
from tokenwire_server.prompt.template import ChatTemplate, built_in
from tokenwire_server.request import limits
from tokenwire_server.request.capabilities import option_needs
from tokenwire_server.request.defaults import beyond_neutral, defaults_in_force
from tokenwire_server.settings import Settings
from tokenwire_server.stream.formats import markers_of

log = logging.getLogger(__name__)


class ServedModel:
    """Does not change once it is made, so any thread may read it."""

    def __init__(
        self,
        backend: Backend,
        backend_name: str,
        settings: Settings,
        template: ChatTemplate | None,
        operator_defaults: pb.Defaults,
        extensions: Extensions,
    ) -> None:
        self.backend = backend
        self.backend_name = backend_name
        self.facts = facts = backend.facts
        self.name = settings.model_name
        self.max_tokens_cap = settings.max_tokens
        self.auto_seed = not settings.no_auto_seed
        self.max_queue = settings.queue_length(facts.max_concurrent)
        self.max_choices = min(limits.CHOICES, facts.max_concurrent + self.max_queue)
        self.extensions = extensions
        self.versions = {"tokenwire": version("tokenwire"), **facts.versions}
        self.gives_tokens = "token_ids" in facts.capabilities

        self.vocabulary = backend.tokenizer.vocabulary
        # Without a vocabulary, no token id can be called wrong.
        self.vocab_size = len(self.vocabulary.pieces) if "tokenize" in facts.capabilities else inf
        self.special_tokens = self.vocabulary.special_tokens()
        self.defaults = defaults_in_force(
            operator_defaults, facts.sampling_defaults, self.vocab_size, neutral=self.gives_tokens
        )
        self.lean_defaults = beyond_neutral(self.defaults).SerializeToString()

        tool_template = None if template else _own_template(facts.tool_template)
        template = template or _own_template(facts.chat_template)
        self.template_hash = template.hash if template else ""
        chat = self._chat_format(template, tool_template, settings) if template else None
        self.chat_format = chat
        self.prompts = PromptBuilder(backend.tokenizer, chat)
        self.marker_ids = _one_token_markers(chat, backend.tokenizer)
        self.constraints = None
        # A constrained answer needs a token to end with.
        if "constraints" in facts.capabilities and facts.end_ids:
            self.constraints = ConstraintCompiler(backend.tokenizer, facts.end_ids)

        above_backend = {
            "chat": chat,
            "tools": chat and chat.tools,
            "reasoning": chat and chat.reasoning,
            "constraints": self.constraints,
        }
        self.capabilities = facts.capabilities - above_backend.keys()
        self.capabilities |= {name for name, there in above_backend.items() if there}
        identity = " ".join((facts.fingerprint, *(chat.identity if chat else ())))
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._check_settings(settings, operator_defaults)

    def require(self, capability: str, field: str) -> None:
        if capability not in self.capabilities:
            if capability == "tools" and self.gives_tokens:
                message = "this model has no known format for tool calls; see --tool-format"
                raise CallError(Reason.UNSUPPORTED, message, field=field)
            raise self.unsupported(field, f"lacks the {capability} capability")

    def unsupported(self, field: str, why: str) -> CallError:
        return CallError(Reason.UNSUPPORTED, f"the {self.backend_name} backend {why}", field=field)

    def soft_tokens(self, adapter: str) -> int:
        """How much of the context the adapter takes."""
        if adapter and adapter not in self.facts.adapters:
            known = ", ".join(sorted(self.facts.adapters)) or "none"
            message = f"there is no adapter {adapter!r}; this server has {known}"
            raise CallError(Reason.UNKNOWN_ADAPTER, message, field="adapter")
        return self.facts.adapters.get(adapter, 0)

    def check_name(self, requested: str) -> None:
        if requested and requested != self.name:
            message = f"this server holds {self.name!r}, not {requested!r}"
            raise CallError(Reason.UNKNOWN_MODEL, message, field="model")

    def _chat_format(
        self, template: ChatTemplate, tool_template: ChatTemplate | None, settings: Settings
    ) -> ChatFormat:
        formats = (settings.tool_format, settings.reasoning_format)
        tools, reasoning = formats if self.gives_tokens else ("none", "none")
        return ChatFormat(template, tool_template, self.vocabulary.named_tokens, tools, reasoning)

    def _check_settings(self, settings: Settings, operator_defaults: pb.Defaults) -> None:
        """Refuse what the operator set and this backend would ignore."""
        backend, facts = self.backend_name, self.facts
        for capability, field in option_needs(operator_defaults):
            if capability not in self.capabilities:
                raise StartupError(f"--default {field}: this {backend} backend cannot take it")
        for name, soft_tokens in facts.adapters.items():
            if soft_tokens > facts.context_length - 4:
                raise StartupError(f"the adapter {name} fills the context; raise --context-length")
        # Only a backend that takes the rendered text can leave a message open.
        if settings.chat_template and "continue_final_message" not in facts.capabilities:
            raise StartupError(
                f"this {backend} backend lays out messages itself; drop --chat-template"
            )
        for capability, flag, chosen in (
            ("tools", "--tool-format", settings.tool_format),
            ("reasoning", "--reasoning-format", settings.reasoning_format),
        ):
            if chosen not in ("auto", "none") and capability not in self.capabilities:
                raise StartupError(f"{flag} needs a chat template and a backend that gives tokens")
        if self.extensions.change_tokens and not self.gives_tokens:
            raise StartupError(f"the {backend} backend takes text; drop the on_tokens hook")


def _one_token_markers(chat: ChatFormat | None, tokenizer: Tokenizer) -> dict[str, int]:
    markers = markers_of(chat.tools, chat.reasoning) if chat else ()
    pieces = tokenizer.vocabulary.pieces
    # The last token, since a SentencePiece tokenizer may put a space before it.
    last_ids = {marker: tokenizer.encode(marker)[-1] for marker in markers}
    return {
        m: id_ for m, id_ in last_ids.items() if id_ < len(pieces) and pieces[id_] == m.encode()
    }


def _own_template(source: str | None) -> ChatTemplate | None:
    try:
        return (built_in(source) or ChatTemplate(source)) if source else None
    except jinja2.TemplateSyntaxError as error:
        log.warning(
            "chat is off: line %d of the model's chat template does not compile (%s); "
            "set --chat-template",
            error.lineno,
            error.message,
        )
        return None
