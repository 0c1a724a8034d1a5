"""Convert keyword arguments to request messages. The proto documents each field."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from tokenwire import _chats
from tokenwire._chats import Message, Schema, Tool
from tokenwire.v1 import generation_pb2 as pb
from tokenwire.v1.embedding_pb2 import EmbedRequest, RerankRequest


class PromptOptions(TypedDict, total=False):
    """The options of `tokenize`. An option that is `None` is left unset."""

    messages: Sequence[Message | Mapping[str, Any]] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    allow_special_tokens: bool | None
    tools: Sequence[Tool | Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    template_args: Mapping[str, Any] | None
    add_bos: bool | None
    truncation: Literal["keep_end"] | None
    model: str | None


class GenerateOptions(PromptOptions, total=False):
    """The options of `generate` and `complete`."""

    tokens: Sequence[int] | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    suppress_eos: bool | None
    max_reasoning_tokens: int | None
    echo: bool | None
    keep_special_tokens: bool | None
    min_chunk_tokens: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    stream_tool_calls: bool | None
    json_schema: Schema | None
    regex: str | None
    choices: Sequence[str] | None
    lark_grammar: str | None
    n: int | None
    cache_salt: str | None
    request_id: str | None
    adapter: str | None
    priority: int | None
    resume: pb.Resume | Mapping[str, Any] | None


class ScoreOptions(PromptOptions, total=False):
    """The options of `score`."""

    tokens: Sequence[int] | None
    cache_salt: str | None
    request_id: str | None
    adapter: str | None
    priority: int | None


class _PoolingOptions(TypedDict, total=False):
    truncate: bool | None
    prompt_name: str | None
    model: str | None
    request_id: str | None


class EmbedOptions(_PoolingOptions, total=False):
    """The options of `embed`."""

    normalize: bool | None
    dimensions: int | None


class RerankOptions(_PoolingOptions, total=False):
    """The options of `rerank`."""

    raw_scores: bool | None
    top_n: int | None


# This maps each option to its place in a request, unless that is the top level.
_PATHS = {
    name: (section, name)
    for section, kind in (
        ("chat", pb.Chat),
        ("sampling", pb.Sampling),
        ("stopping", pb.Stopping),
        ("output", pb.Output),
        ("constraint", pb.Constraint),
    )
    for name in kind.DESCRIPTOR.fields_by_name
} | {
    "tokens": ("tokens", "ids"),
    "choices": ("constraint", "choices", "values"),
    "template_args": ("chat", "template_args_json"),
    "stop": ("stopping", "sequences"),
    "stop_token_ids": ("stopping", "token_ids"),
}


def generate_request(prompt: str | None, options: GenerateOptions) -> pb.GenerateRequest:
    request = pb.GenerateRequest()
    _fill(request, prompt, options, known=GenerateOptions.__optional_keys__)
    return request


def tokenize_request(prompt: str | None, options: PromptOptions) -> pb.TokenizeRequest:
    request = pb.TokenizeRequest()
    _fill(request, prompt, options, known=PromptOptions.__optional_keys__)
    return request


def score_request(
    prompt: str | None, candidates: Sequence[str], options: ScoreOptions
) -> pb.ScoreRequest:
    request = pb.ScoreRequest()
    _fill(request, prompt, options, known=ScoreOptions.__optional_keys__)
    _set(request, "candidates", candidates)
    return request


def embed_request(inputs: str | Sequence[str], options: EmbedOptions) -> EmbedRequest:
    request = EmbedRequest()
    for name, value in {
        "inputs": inputs,
        **_given(options, EmbedOptions.__optional_keys__),
    }.items():
        _set(request, name, value)
    return request


def rerank_request(query: str, texts: Sequence[str], options: RerankOptions) -> RerankRequest:
    request, given = RerankRequest(), _given(options, RerankOptions.__optional_keys__)
    for name, value in {"query": query, "texts": texts, **given}.items():
        _set(request, name, value)
    return request


def _given(options: Mapping[str, Any], known: frozenset[str]) -> dict[str, Any]:
    if unknown := options.keys() - known:
        raise TypeError(
            f"unknown option {min(unknown)!r}; the options are {', '.join(sorted(known))}"
        )
    return {name: value for name, value in options.items() if value is not None}


def _fill(
    request: Any, prompt: str | None, options: Mapping[str, Any], known: frozenset[str]
) -> None:
    given = ({} if prompt is None else {"prompt": prompt}) | _given(options, known)
    inputs = [
        name for name in ("prompt", "messages", "tokens") if name == "prompt" or name in known
    ]
    if sum(name in given for name in inputs) != 1:
        raise TypeError(f"give exactly one of {', '.join(inputs)}")
    if len(constraints := given.keys() & pb.Constraint.DESCRIPTOR.fields_by_name) > 1:
        raise TypeError(f"give only one of {', '.join(sorted(constraints))}")
    for name, value in given.items():
        if name in _PATHS and _PATHS[name][0] == "chat" and "messages" not in given:
            raise TypeError(f"{name} needs messages")
        _set(request, name, value)


def _set(request: Any, name: str, value: Any) -> None:
    try:
        value = _to_field(name, value)
        for key in reversed(_PATHS.get(name, (name,))):
            value = {key: value}
        request.MergeFrom(type(request)(**value))
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name}: {error}") from None


def _to_field(name: str, value: Any) -> Any:
    match name:
        case "messages":
            return [_chats.to_message(message) for message in value]
        case "tools":
            return [_chats.to_tool(tool) for tool in value]
        case "tool_choice":
            return _chats.to_tool_choice(value)
        case "json_schema" | "template_args":
            return _chats.json_text(value)
        case "logprobs" | "prompt_logprobs" if isinstance(value, bool):
            return 0 if value else None
        case "truncation":
            return _chats.enum_value(pb.Truncation, "TRUNCATION_", value)
        case "stop" | "choices" | "candidates" | "inputs" | "texts" if isinstance(value, str):
            return [value]
        case "logit_bias":
            return dict(value)
    return value
