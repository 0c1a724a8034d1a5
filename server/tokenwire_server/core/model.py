"""The loaded model as callers see it: the backend's info together with the operator's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf

from tokenwire_backends import Capability, ModelInfo, Vocabulary
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.types import Defaults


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
    defaults: Defaults
    max_tokens_cap: int | None
    max_queue: int
    auto_seed: bool
    template_hash: str
    template_variables: frozenset[str]
    tool_format: str
    reasoning_format: str
    end_of_turn: int | str | None  # A chat's turn also ends with this token, or this text.
    # An earlier release may not have known a format. Its fingerprints map to those that it knew.
    earlier_fingerprints: Mapping[str, frozenset[str]]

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

    def unsupported(self, field: str, why: str) -> CallError:
        return CallError(Reason.UNSUPPORTED, f"the {self.backend_name} backend {why}", field=field)
