"""The loaded model as callers see it: the backend's info together with the operator's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf

from tokenwire_backends import Capability, ModelInfo, Vocabulary
from tokenwire_backends.pooling import PoolingInfo
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.tenants import Tenant
from tokenwire_server.core.types import Defaults

_KINDS = {
    Capability.EMBED: "an embedding model, for Embed and /v1/embeddings",
    Capability.RERANK: "a reranker, for Rerank and /v1/rerank",
    None: "a model that generates text",
}


def turn_end_ids(info: ModelInfo, end_of_turn: int | str | None) -> frozenset[int]:
    """Return the model's own end ids, and the chat template's end of a turn if that is a token."""
    return info.end_ids | ({end_of_turn} if isinstance(end_of_turn, int) else set())


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """It is plain data, so any thread may read it."""

    name: str
    backend_name: str
    info: ModelInfo
    vocabulary: Vocabulary
    capabilities: frozenset[str]  # These are the backend's, and those of the chat template.
    fingerprint: str  # It covers the backend's fingerprint, the templates and the formats.
    versions: Mapping[str, str]
    max_queue: int
    pooling: PoolingInfo | None = None  # A model that has this generates nothing.
    defaults: Defaults = field(default_factory=Defaults)
    operator_defaults: Defaults = field(default_factory=Defaults)  # These lack the model's own.
    max_tokens_cap: int | None = None
    auto_seed: bool = False
    template_hash: str = ""
    template_variables: frozenset[str] = frozenset()
    tool_format: str = ""
    reasoning_format: str = ""
    end_of_turn: int | str | None = None  # A chat's turn also ends with this token, or this text.
    adapter_fingerprints: Mapping[str, str] = field(default_factory=dict)
    # Resume tokens of versions 1 and 2 hold one of these. Each maps to the formats that it covers.
    earlier_fingerprints: Mapping[str, frozenset[str]] = field(default_factory=dict)

    @property
    def gives_tokens(self) -> bool:
        return Capability.TOKEN_IDS in self.capabilities

    @property
    def vocab_size(self) -> float:
        """It is infinite without a vocabulary, since no token id can then be called wrong."""
        return len(self.vocabulary.pieces) if Capability.TOKENIZE in self.capabilities else inf

    @property
    def max_choices(self) -> int:
        return min(limits.CHOICES, self.info.max_concurrent + self.max_queue)

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        return self.vocabulary.special_tokens()

    def adapters_for(self, tenant: Tenant) -> Mapping[str, int]:
        adapters, allowed = self.info.adapters, tenant.adapters
        return adapters if allowed is None else {n: adapters[n] for n in adapters if n in allowed}

    def as_seen_by(self, tenant: Tenant) -> "ServedModel":
        """Return the model without the adapters that the tenant may not use, or even know of."""
        if tenant.adapters is None:
            return self
        return replace(self, info=replace(self.info, adapters=self.adapters_for(tenant)))

    def embedding_size(self, dimensions: int | None) -> int:
        """Return the most values that a vector has if a request asks for `dimensions`."""
        own = self.pooling.dimensions if self.pooling else 0
        return min(max(dimensions or own, 0), own)

    def require_task(self, task: Capability | None) -> None:
        """Raise unless the model embeds, reranks or, for `None`, generates."""
        own = next(each for each in _KINDS if each is None or each in self.capabilities)
        if task is not own:
            message = f"{self.name} is {_KINDS[own]}; this call needs {_KINDS[task].split(',')[0]}"
            raise CallError(Reason.UNSUPPORTED, message)

    def unsupported(self, field: str, why: str) -> CallError:
        return CallError(Reason.UNSUPPORTED, f"the {self.backend_name} backend {why}", field=field)
