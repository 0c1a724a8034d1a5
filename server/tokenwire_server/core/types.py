"""What the service takes and yields, whichever protocol a call comes by.

Names and meanings are those of `generation.proto`, so an error's field path is right for both. In a
request, `None` or an empty collection means unset, and no string may hold a lone surrogate.
"""

import hashlib
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from enum import Enum, IntEnum, auto
from typing import Any, Generic, NamedTuple, TypeVar

from tokenwire_backends import TokenLogprob
from tokenwire_server.core.tenants import ANONYMOUS, Tenant

T = TypeVar("T")

Role = IntEnum("Role", ["UNSPECIFIED", "SYSTEM", "USER", "ASSISTANT", "TOOL", "DEVELOPER"], start=0)
ToolMode = IntEnum("ToolMode", ["UNSPECIFIED", "AUTO", "NONE", "REQUIRED"], start=0)
Truncation = IntEnum("Truncation", ["UNSPECIFIED", "KEEP_END"], start=0)


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class StoppingOptions:
    max_tokens: int | None = None
    min_tokens: int | None = None
    sequences: Sequence[str] = ()
    token_ids: Sequence[int] = ()
    suppress_eos: bool | None = None
    max_reasoning_tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    echo: bool | None = None
    keep_special_tokens: bool | None = None
    min_chunk_tokens: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    stream_tool_calls: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Options:
    """The sections of a request whose fields take the operator's or the model's defaults."""

    sampling: SamplingOptions = SamplingOptions()
    stopping: StoppingOptions = StoppingOptions()
    output: OutputOptions = OutputOptions()


@dataclass(frozen=True, kw_only=True)
class Defaults(Options):
    added_stop_sequences: Sequence[str] = ()


@dataclass(frozen=True)
class ToolCall:
    """A call in a chat's history, or one that an answer makes."""

    index: int = 0
    id: str = ""
    name: str = ""
    arguments: str = ""
    withdrawn: bool = False


@dataclass(frozen=True)
class Image:
    data: bytes = b""


@dataclass(frozen=True, kw_only=True)
class Part:
    text: str | None = None
    image: Image | None = None


@dataclass(frozen=True, kw_only=True)
class Message:
    role: Role = Role.UNSPECIFIED
    content: str = ""
    parts: Sequence[Part] = ()
    name: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str = ""
    description: str = ""
    parameters_json: str = ""
    strict: bool = False


@dataclass(frozen=True, kw_only=True)
class ToolChoice:
    mode: ToolMode | None = None
    name: str | None = None


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Sequence[Message] = ()
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    allow_special_tokens: bool = False
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    template_args_json: str = ""

    def images(self) -> Iterator[tuple[str, Image]]:
        """Yield each image in order, with its field."""
        for index, message in enumerate(self.messages):
            for place, part in enumerate(message.parts):
                if part.image:
                    yield f"chat.messages[{index}].parts[{place}].image", part.image

    @property
    def must_call(self) -> bool:
        return self.tool_choice.name is not None or self.tool_choice.mode is ToolMode.REQUIRED

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice.mode is not ToolMode.NONE

    @property
    def enforces_tools(self) -> bool:
        return self.must_call or (self.may_call and any(tool.strict for tool in self.tools))


@dataclass(frozen=True)
class Tokens:
    ids: Sequence[int] = ()


@dataclass(frozen=True)
class Choices:
    values: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class ConstraintSpec:
    json_schema: str | None = None
    regex: str | None = None
    choices: Choices | None = None
    lark_grammar: str | None = None


@dataclass(frozen=True, kw_only=True)
class Resume:
    resume_token: str = ""
    token_ids: Sequence[int] = ()


@dataclass(frozen=True, kw_only=True)
class Request(Options):
    """A request to generate, or to tokenize. It sets one of `prompt`, `chat` and `tokens`."""

    prompt: str | None = None
    chat: Chat | None = None
    tokens: Tokens | None = None
    truncation: Truncation = Truncation.UNSPECIFIED
    add_bos: bool | None = None
    model: str = ""
    request_id: str = ""
    adapter: str = ""
    priority: int = 0
    resume: Resume | None = None
    constraint: ConstraintSpec | None = None
    n: int | None = None
    cache_salt: str = ""
    # Other APIs can ask for these two. The proto lacks them, so such an answer cannot be resumed.
    single_call: bool = False  # The answer ends with its first tool call.
    prompt_only: bool = False  # The answer has no tokens; the prompt's echo and logprobs remain.
    unlimited: bool = False  # The model's own default for `max_tokens` does not hold.
    tenant: Tenant = ANONYMOUS  # The service sets this, and never from what the request says.

    @property
    def cache_partition(self) -> str:
        """Return what two requests must have in common to share any cached work."""
        if not (key := self.tenant.cache_key):
            return self.cache_salt
        return hashlib.sha256(ascii((key, self.cache_salt)).encode()).hexdigest()

    @property
    def input_field(self) -> str:
        """Name the input that is set, or the group if none is."""
        text = "input" if self.prompt is None else "prompt"
        return "chat" if self.chat else "tokens" if self.tokens else text

    @property
    def constrained(self) -> bool:
        return bool(self.constraint or (self.chat and self.chat.enforces_tools))


@dataclass(frozen=True, kw_only=True)
class ScoreRequest(Request):
    candidates: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class EmbedRequest:
    inputs: Sequence[str] = ()
    truncate: bool = False
    normalize: bool | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    model: str = ""
    request_id: str = ""


@dataclass(frozen=True, kw_only=True)
class RerankRequest:
    query: str = ""
    texts: Sequence[str] = ()
    truncate: bool = False
    raw_scores: bool = False
    top_n: int | None = None
    prompt_name: str | None = None
    model: str = ""
    request_id: str = ""


@dataclass(frozen=True, kw_only=True)
class DetokenizeRequest:
    token_ids: Sequence[int] = ()
    keep_special_tokens: bool = False
    model: str = ""


def given(message: object, without: Container[str] = ()) -> dict[str, Any]:
    """Return the fields that are set, as nested dictionaries. A section with none is left out."""
    fields = {}
    for name, value in vars(message).items():
        if value is not None and name not in without:
            value = given(value) if is_dataclass(value) else value
            if value not in ((), {}):
                fields[name] = value
    return fields


class FinishReason(Enum):
    EOS = auto()
    STOP_SEQUENCE = auto()
    STOP_TOKEN = auto()
    MAX_TOKENS = auto()
    CONTEXT_FULL = auto()
    TOOL_CALLS = auto()


@dataclass(frozen=True, slots=True)
class Ending:
    reason: FinishReason
    stop_sequence: str = ""


@dataclass(slots=True)
class Delta:
    """Some tokens of one choice, with exactly what they released."""

    token_ids: list[int]
    text: str
    ending: Ending | None = None
    tokens_without_ids: int = 0  # A text backend counts tokens, but gives no ids.
    choice: int = 0
    reasoning: str = ""
    reasoning_tokens: int = 0  # A token that was held back counts when its reasoning is released.
    tool_calls: Sequence[ToolCall] = ()
    logprobs: Sequence[TokenLogprob] = ()
    prompt_logprobs: Sequence[TokenLogprob] = ()

    @property
    def token_count(self) -> int:
        return len(self.token_ids) + self.tokens_without_ids


def merge(deltas: Sequence[Delta]) -> Delta:
    return Delta(
        token_ids=[token for delta in deltas for token in delta.token_ids],
        text="".join(delta.text for delta in deltas),
        ending=deltas[-1].ending,
        tokens_without_ids=sum(delta.tokens_without_ids for delta in deltas),
        choice=deltas[0].choice,
        reasoning="".join(delta.reasoning for delta in deltas),
        reasoning_tokens=sum(delta.reasoning_tokens for delta in deltas),
        tool_calls=[call for delta in deltas for call in delta.tool_calls],
        logprobs=[logprob for delta in deltas for logprob in delta.logprobs],
        prompt_logprobs=[logprob for delta in deltas for logprob in delta.prompt_logprobs],
    )


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    estimated: bool = False


class Start(NamedTuple):
    request_id: str
    model: str
    fingerprint: str
    seed: int | None
    truncated_tokens: int
    resume_token: str


class Progress(NamedTuple):
    queue_position: int
    prefilled_tokens: int


class Timing(NamedTuple):
    queue: float  # These are in seconds.
    first_token: float
    total: float


class Chunk(NamedTuple):
    delta: Delta
    usage: Usage
    start: Start | None  # Only the first chunk has it.
    progress: Progress | None  # It marks a heartbeat, whose delta is empty.
    timing: Timing | None  # Only the last chunk has it.


class CandidateScore(NamedTuple):
    logprob: float
    share: float
    tokens: int


class Rank(NamedTuple):
    place: int  # The proto calls this `index`, which a tuple has as a method.
    score: float


class Result(NamedTuple, Generic[T]):
    """The outcome of a call that does not stream."""

    value: T
    usage: Usage
    truncated_tokens: int
