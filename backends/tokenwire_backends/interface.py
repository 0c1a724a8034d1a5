"""What the server asks of an engine.

A backend turns token ids into more token ids. Templates, text, stop sequences, usage and finish
reasons are decided once, above it, so that no two engines can disagree on them.
"""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from tokenwire_backends.runtime.constraints import Constraint

# Request options that a backend may lack. Each is also the name of a capability.
OPTIONS = frozenset(
    {
        *("temperature", "top_k", "top_p", "min_p", "seed", "logit_bias"),
        *("repetition_penalty", "frequency_penalty", "presence_penalty"),
        *("min_tokens", "stop_token_ids", "suppress_eos"),
    }
)
# What every backend that works on token ids can do.
TOKEN_CAPABILITIES = OPTIONS | {
    *("token_ids", "token_counts", "tokenize", "continue_final_message", "resume"),
    *("constraints", "logprobs", "prompt_logprobs", "n", "cache_salt"),
}
# Where a logprob is cut off, so that it is finite.
LEAST_LOGPROB = -10_000.0


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadOptions:
    """The operator's wishes. `None` leaves the choice to the backend."""

    model: str
    revision: str | None = None
    context_length: int | None = None
    cache_tokens: int | None = None
    max_concurrent: int | None = None
    threads: int | None = None
    device: str | None = None
    dtype: str | None = None
    gpu_layers: int | None = None
    trust_remote_code: bool = False
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    adapters: Mapping[str, str] = field(default_factory=dict)  # Paths, by name.
    max_memory: Mapping[str, str] = field(default_factory=dict)  # Sizes, by device.
    offload_folder: str | None = None
    loader: str | None = None
    loop_text: str | None = None
    no_prefix_cache: bool = False
    no_speculation: bool = False
    quantize: str | None = None
    compile_cache: str | None = None

    @property
    def slots(self) -> int:
        """How many jobs run at once on an engine that batches, unless a GPU has room for more."""
        return self.max_concurrent or 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How tokens are chosen. The defaults are neutral."""

    temperature: float = 1.0  # Exactly 0 for greedy.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class TextJob:
    """A request as a backend without the `token_ids` capability needs it."""

    prompt: str
    messages: Sequence[Mapping[str, str]]  # A raw prompt is one user message.
    options: Mapping[str, Any]  # Only what someone set: `OPTIONS`, `max_tokens` and `stop`.


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """One answer to generate. It is valid and complete, so no engine's own default can leak in.

    The prompt is not empty, and with `max_tokens` it fits the context. The job is over once the
    answer has `max_tokens` tokens, or after one of `ending_ids`.
    """

    prompt_ids: tuple[int, ...]
    # The start of the answer, generated elsewhere. It counts towards every limit and penalty.
    resumed_ids: tuple[int, ...] = ()
    sampling: Sampling
    max_tokens: int
    min_tokens: int = 0  # None of the first `min_tokens` tokens may be one of `ending_ids`.
    ending_ids: frozenset[int] = frozenset()
    banned_ids: frozenset[int] = frozenset()
    adapter: str = ""
    soft_tokens: int = 0  # Positions that the adapter takes before the prompt.
    cache_salt: str = ""  # Jobs share a prefix only if this and the adapter are equal.
    choice: int = 0  # Jobs that differ only in this must draw different tokens.
    repeatable: bool = True  # If false, no caller knows the seed, so the engine may ignore it.
    constraint: "Constraint | None" = None  # This job's own, and already past `resumed_ids`.
    logprobs: int | None = None  # How many alternatives; `None` for no scores at all.
    prompt_logprobs: int | None = None  # The same. Never set with `resumed_ids`.
    text: TextJob | None = None


@dataclass(slots=True)
class Score:
    """A token's logprob in the model's raw distribution, and the likeliest tokens, best first."""

    token_id: int
    logprob: float | None
    best_ids: Sequence[int] = ()
    best_logprobs: Sequence[float] = ()


@dataclass(slots=True)
class Step:
    """What a job has gained since its last step."""

    token_ids: Sequence[int] = ()
    prefilled: int = 0  # In a step with no tokens: how much of the prompt has been computed.
    cached_tokens: int = 0  # How much of the prompt came from the prefix cache.
    scores: Sequence[Score] = ()  # One for each of `token_ids`, if the job asks.
    prompt_scores: Sequence[Score] = ()  # In order, from the prompt's second token on.


@dataclass(frozen=True, slots=True, kw_only=True)
class TextStep:
    """The text that a job has gained, from a backend without the `token_ids` capability."""

    text: str
    answer_tokens: int  # In the whole answer so far; never above the job's `max_tokens`.
    prompt_tokens: int | None = None  # If the backend knows better than its tokenizer.
    last: bool = False
    cut_short: bool = False  # With `last`: a limit ended the answer, not the model.


@dataclass(frozen=True, slots=True, kw_only=True)
class Vocabulary:
    """A tokenizer's tokens, as data."""

    pieces: Sequence[bytes]  # By id: the bytes that the token adds to a text.
    special_ids: frozenset[int]
    bos_id: int | None
    adds_bos: bool  # Whether the model expects raw text to start with the BOS.
    adds_space: bool  # Whether encoding puts a space before the text, as SentencePiece does.
    named_tokens: Mapping[str, str]  # `bos_token`, `eos_token` and the like, for templates.

    def special_tokens(self) -> dict[str, int]:
        """The id of each special token, by its spelling."""
        spelled = (token for token in sorted(self.special_ids) if self.pieces[token])
        return {self.pieces[token].decode(errors="replace"): token for token in spelled}


class Tokenizer(Protocol):
    """Turns text into ids and adds no token of its own. Safe to call from any thread."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    def encode(self, text: str) -> list[int]:
        """Special tokens in `text` become their ids."""

    def encode_plain(self, text: str, *, after_special: bool) -> list[int]:
        """Special tokens in `text` stay text. `after_special` tells what comes before it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFacts:
    """What the server needs to know of a loaded model, and what it tells callers."""

    context_length: int
    max_concurrent: int
    end_ids: frozenset[int]  # Every token that ends a turn.
    capabilities: frozenset[str]
    chat_template: str | None  # Its source, or the name of a built-in one.
    tool_template: str | None = None  # If the model has another one for chats with tools.
    sampling_defaults: Mapping[str, float]  # The model's own, by the field names of `Sampling`.
    fingerprint: str  # Of the weights and the tokenizer.
    revision: str
    device: str
    quantization: str
    versions: Mapping[str, str]
    adapters: Mapping[str, int] = field(default_factory=dict)  # Each one's `soft_tokens`.
    # False if the engine takes `resumed_ids` as part of the prompt, which some options can tell.
    replays_sampler: bool = True
    execution_path: str = ""  # Which way of running a step is in use, if the engine has several.
    fallbacks: tuple[str, ...] = ()  # The faster ways that failed their check at start.


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineStats:
    cache_use: float | None = None  # The share of the KV cache that running jobs hold, if known.
    # Totals since the start.
    recomputed_tokens: int = 0
    accepted_drafts: int = 0
    rejected_drafts: int = 0


class Backend(Protocol):
    """One model on one engine. `facts` and `tokenizer` exist once `load` has returned."""

    @property
    def facts(self) -> ModelFacts: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    async def load(self) -> None:
        """Get ready to serve without blocking the event loop, or raise `LoadError`."""

    def generate(self, job: Job) -> AsyncGenerator[Step | TextStep, None]:
        """Yield the job's tokens. Closing the generator cancels the job.

        Raises `EngineDead` if the engine is lost. Any other error fails this job alone.
        """

    async def ping(self) -> EngineStats:
        """Return once the engine has shown that it is not stuck, or raise `EngineDead`."""

    async def close(self) -> None:
        """Stop the engine and free what it holds."""
