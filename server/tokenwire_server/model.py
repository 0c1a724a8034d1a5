"""The loaded model as callers see it: the backend's facts together with the operator's settings."""

import hashlib
import logging

import jinja2

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import Backend
from tokenwire_server.errors import CallError, Reason
from tokenwire_server.prompt.builder import PromptBuilder
from tokenwire_server.prompt.template import ChatTemplate
from tokenwire_server.request.defaults import defaults_in_force
from tokenwire_server.settings import Settings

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
    ) -> None:
        self.backend = backend
        self.backend_name = backend_name
        self.facts = facts = backend.facts
        self.name = settings.model_name
        self.max_tokens_cap = settings.max_tokens
        self.max_concurrent = settings.max_concurrent

        self.vocabulary = backend.tokenizer.vocabulary
        self.vocab_size = len(self.vocabulary.pieces)
        self.special_tokens = self.vocabulary.special_tokens()
        self.defaults = defaults_in_force(
            operator_defaults, facts.sampling_defaults, self.vocab_size
        )

        template = template or _own_template(facts.chat_template)
        self.prompts = PromptBuilder(backend.tokenizer, template)
        self.template_hash = template.hash if template else ""
        self.capabilities = facts.capabilities | ({"chat"} if template else set())
        identity = f"{facts.fingerprint} {self.template_hash}"
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]

    def check_name(self, requested: str) -> None:
        if requested and requested != self.name:
            message = f"this server holds {self.name!r}, not {requested!r}"
            raise CallError(Reason.UNKNOWN_MODEL, message, field="model")


def _own_template(source: str | None) -> ChatTemplate | None:
    try:
        return ChatTemplate(source) if source else None
    except jinja2.TemplateSyntaxError as error:
        log.warning(
            "chat is off: line %d of the model's chat template does not compile (%s); "
            "set --chat-template",
            error.lineno,
            error.message,
        )
        return None
