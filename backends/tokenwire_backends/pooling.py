"""What the server asks of an embedding model or a reranker, which pools a text into one output.

A backend turns token ids into raw outputs. Prompts, truncation, normalizing and a score's
activation are decided once, above it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from tokenwire_backends.capabilities import Capability
from tokenwire_backends.interface import Engine

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Vectors: TypeAlias = "NDArray[np.float32]"


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts around a text, or around and between a pair."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    # If set, the tokens have type 1 from this index of `between` on.
    second_type_from: int | None = None

    @property
    def length(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


@dataclass(frozen=True, slots=True, kw_only=True)
class InputTemplate:
    """A chat template that lays out each text or pair, in place of a frame."""

    source: str
    variables: Mapping[str, Any]
    takes_parts: bool | None  # Whether a content is a list of parts, if the files say.
    add_generation_prompt: bool
    keeps_suffix: bool  # Whether truncation keeps the tokens that the template ends with.


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingInfo:
    """What a model's files say of its inputs and outputs."""

    dimensions: int  # A reranker has 0. Of a wider output, only this many first values are served.
    frame: Frame
    template: InputTemplate | None = None
    cuts_start: bool = False  # Whether truncation cuts the start of a text, and not its end.
    normalizes: bool = False
    sigmoid: bool = False  # A reranker's score is its logit, or else the sigmoid of that.
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""  # This is a name.
    pools_prompt: bool = True


def pooling_capabilities(pooling: PoolingInfo) -> frozenset[str]:
    task = Capability.EMBED if pooling.dimensions else Capability.RERANK
    return frozenset({task, Capability.TOKENIZE, Capability.TOKEN_COUNTS})


@dataclass(frozen=True, slots=True)
class PoolingInput:
    """A text or a pair with its frame. It is not empty, and fits the context."""

    token_ids: Sequence[int]
    first_type_tokens: int  # The rest have type 1.
    unpooled_tokens: int = 0  # These first tokens are attended to, but left out of the pooling.


class PoolingBackend(Engine, Protocol):
    """A backend that claims the `embed` or the `rerank` capability."""

    @property
    def pooling(self) -> PoolingInfo: ...

    @property
    def batch_tokens(self) -> int:
        """Return the token budget of a batch. Only a single input may exceed it."""

    async def pool(self, inputs: Sequence[PoolingInput]) -> Vectors:
        """Return a row for each input: its vector before normalizing, or its one logit.

        It raises `EngineDead` if the engine is lost. Any other error fails this batch alone.
        """
