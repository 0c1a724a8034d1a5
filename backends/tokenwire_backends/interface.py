"""What the server asks of an engine.

A backend turns token ids into more token ids. Templates, text, stop sequences, usage and finish
reasons are decided once, above it, so that no two engines can disagree on them.
"""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tokenwire_backends.images import ImageSpan, Vision

if TYPE_CHECKING:
    from tokenwire_backends.constraint import Constraint

# Logprobs are clamped to this floor, so that they are finite.
LEAST_LOGPROB = -10_000.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How tokens are chosen. The defaults are neutral."""

    temperature: float = 1.0  # A temperature of exactly 0 selects greedy decoding.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Bans:
    """The tokens that a model's own files forbid it to sample."""

    ids: frozenset[int] = frozenset()
    first_ids: frozenset[int] = frozenset()  # None of these may start an answer.
    # The last token of each may not follow the others, even if they begin in the prompt.
    sequences: tuple[tuple[int, ...], ...] = ()

    @property
    def reach(self) -> int:
        """Return how many of an answer's last tokens `after` needs."""
        return max(map(len, self.sequences), default=1)

    def after(self, prompt: Sequence[int], answer: Sequence[int]) -> set[int]:
        """Return the tokens besides `ids` that may not come next."""
        banned = set() if answer else set(self.first_ids)
        if self.sequences:
            tail = (*prompt[-self.reach :], *answer[-self.reach :])
            banned.update(each[-1] for each in self.sequences if tail[1 - len(each) :] == each[:-1])
        return banned


@dataclass(frozen=True, slots=True, kw_only=True)
class TextJob:
    """A request as a `TextBackend` needs it."""

    prompt: str
    messages: Sequence[Mapping[str, str]]  # A raw prompt is one user message.
    # Only options that someone set are present, out of `OPTIONS`, `max_tokens` and `stop`.
    options: Mapping[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """One answer to generate. It is valid and complete, so no engine's own default can leak in.

    The prompt is not empty, and with `max_tokens` it fits the context. The job is over once the
    answer has `max_tokens` tokens, or after one of `ending_ids`.
    """

    prompt_ids: tuple[int, ...]
    images: tuple[ImageSpan, ...] = ()  # Only a backend with `ModelInfo.vision` gets any.
    # These ids start the answer and were generated elsewhere. They count towards every limit and
    # penalty.
    resumed_ids: tuple[int, ...] = ()
    sampling: Sampling
    max_tokens: int
    min_tokens: int = 0  # None of the first `min_tokens` tokens may be one of `ending_ids`.
    ending_ids: frozenset[int] = frozenset()
    banned_ids: frozenset[int] = frozenset()  # These include `bans.ids`.
    bans: Bans = Bans()  # These are the backend's own `ModelInfo.bans`.
    adapter: str = ""
    soft_tokens: int = 0  # The adapter takes this many positions before the prompt.
    first_position: int = 0  # Only a backend sets this, for its own rotary embedding.
    # Jobs may share cached work only if this and the adapter are equal. It also differs by tenant.
    cache_salt: str = ""
    # Where jobs compete inside an engine, each tenant's together should get this share.
    tenant: str = ""
    share: float = 1
    choice: int = 0  # Jobs that differ only in this must draw different tokens.
    repeatable: bool = True  # If false, no caller knows the seed, so the engine may ignore it.
    # The constraint belongs to this job alone, and has already accepted `resumed_ids`.
    constraint: "Constraint | None" = None
    # These two give the number of alternatives for each token; `None` asks for no logprobs.
    logprobs: int | None = None
    prompt_logprobs: int | None = None  # A job never has both this and `resumed_ids`.
    # A backend may leave out the logprobs of the prompt's tokens before this one.
    prompt_logprobs_from: int = 1
    text: TextJob | None = None  # It is set if, and only if, the backend is a `TextBackend`.


@dataclass(slots=True)
class TokenLogprob:
    """A token's logprob in the model's raw distribution, and the likeliest tokens, best first."""

    token_id: int
    logprob: float | None
    best_ids: Sequence[int] = ()
    best_logprobs: Sequence[float] = ()


@dataclass(slots=True)
class Step:
    """What a job has gained since its last step."""

    token_ids: Sequence[int] = ()
    prefilled: int = 0  # A step with no tokens reports how many prompt tokens have been computed.
    cached_tokens: int = 0  # This many prompt tokens came from the prefix cache.
    # If the job asks for logprobs, each of `token_ids` has one.
    scores: Sequence[TokenLogprob] = ()
    # The prompt's logprobs come in order, from its second token or `prompt_logprobs_from`.
    prompt_scores: Sequence[TokenLogprob] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class TextStep:
    """The text that a job on a `TextBackend` has gained since its last step."""

    text: str
    # The count covers the whole answer so far, and never exceeds the job's `max_tokens`.
    answer_tokens: int
    # A backend sets this if it knows the count better than its tokenizer does.
    prompt_tokens: int | None = None
    last: bool = False
    # In the last step, true means that a limit ended the answer, not the model.
    cut_short: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Vocabulary:
    """A tokenizer's tokens, as data."""

    pieces: Sequence[bytes]  # `pieces[id]` holds the bytes that the token adds to a text.
    special_ids: frozenset[int]
    bos_id: int | None
    adds_bos: bool  # If true, the model expects raw text to start with the BOS.
    adds_space: bool  # If true, encoding puts a space before the text, as SentencePiece does.
    # Chat templates read these by name: `bos_token`, `eos_token` and the like.
    named_tokens: Mapping[str, str]

    def special_tokens(self) -> dict[str, int]:
        """Return the id of each special token, keyed by its spelling."""
        spelled = (token for token in sorted(self.special_ids) if self.pieces[token])
        return {self.pieces[token].decode(errors="replace"): token for token in spelled}


class Tokenizer(Protocol):
    """A tokenizer turns text into ids and adds no token of its own. Any thread may call it."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    def encode(self, text: str) -> list[int]:
        """Encode `text`, turning the special tokens in it into their ids."""

    def encode_plain(self, text: str, *, after_special: bool) -> list[int]:
        """Encode `text`, treating the special tokens in it as ordinary text.

        `after_special` is true if the text follows a special token instead of starting the input.
        """


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    """What the server needs to know of a loaded model, and what it tells callers."""

    context_length: int
    max_concurrent: int
    end_ids: frozenset[int]  # Each of these tokens ends a turn.
    capabilities: frozenset[str]
    # A template is given as its source, or as the name of a built-in one.
    chat_template: str | None
    tool_template: str | None = None  # Some models have a separate template for chats with tools.
    # The model's own defaults are keyed by the field names of `Sampling`.
    sampling_defaults: Mapping[str, float]
    # These are its defaults for `max_tokens` and `min_tokens`.
    stopping_defaults: Mapping[str, int] = field(default_factory=dict)
    stop_sequences: Sequence[str] = ()  # Each of these texts ends an answer that has no constraint.
    bans: Bans = Bans()
    fingerprint: str  # The fingerprint covers the weights and the tokenizer.
    revision: str
    device: str
    quantization: str
    versions: Mapping[str, str]
    # Each adapter's name maps to its `soft_tokens`.
    adapters: Mapping[str, int] = field(default_factory=dict)
    # An engine that takes `resumed_ids` as part of the prompt sets this to false, since that
    # changes the effect of some options.
    replays_sampler: bool = True
    execution_path: str = ""  # An engine with several ways of running a step names the one in use.
    fallbacks: tuple[str, ...] = ()  # These faster paths failed their check at startup.
    # The chat template may call these by name.
    template_functions: Mapping[str, Callable[..., str]] = field(default_factory=dict)
    needed_options: frozenset[str] = frozenset()  # The engine has no default for these options.
    vision: Vision | None = None  # A model that takes images has this.
    # This hash of each tensor stands apart, since versions 1 and 2 of the resume token lack it.
    tensor_fingerprint: str = ""
    # These engine arguments replace the model's configuration. Those versions lack them too.
    config_overrides: Mapping[str, object] = field(default_factory=dict)


class DraftCounts(NamedTuple):
    accepted: int
    rejected: int


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineStats:
    # Running jobs hold this share of the KV cache; `None` means that it is unknown.
    cache_use: float | None = None
    # These are totals since startup.
    recomputed_tokens: int = 0
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    encoded_images: int = 0
    evicted_prefixes: int = 0
    # An engine that knows which drafter gave each draft token also counts them by its name.
    drafts: Mapping[str, DraftCounts] = field(default_factory=dict)


class Engine(Protocol):
    """One model on one engine. `facts` and `tokenizer` exist once `load` has returned."""

    @property
    def facts(self) -> ModelInfo:
        """Return the model info. Released plug-ins use this name for it."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    async def load(self) -> None:
        """Get ready to serve without blocking the event loop, or raise `LoadError`."""

    async def ping(self) -> EngineStats:
        """Return once the engine has shown that it is not stuck, or raise `EngineDead`."""

    async def close(self) -> None:
        """Stop the engine and free what it holds."""


class Backend(Engine, Protocol):
    """A backend that works on token ids, and claims the `token_ids` capability."""

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        """Yield the job's tokens. Closing the generator cancels the job.

        It raises `EngineDead` if the engine is lost. Any other error fails this job alone.
        """


class TextBackend(Engine, Protocol):
    """A backend that takes and gives only text, and so lacks the `token_ids` capability."""

    def generate(self, job: Job) -> AsyncGenerator[TextStep, None]:
        """Yield the answer to `job.text`. It is cancelled and fails as `Backend.generate` is."""
