"""Check a request against the proto's ranges, the limits and the model's capabilities."""

import re
from collections.abc import Collection, Iterator
from math import inf
from typing import Any

from tokenwire_backends import Capability
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, invalid
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import (
    Chat,
    DetokenizeRequest,
    Options,
    Request,
    Role,
    ScoreRequest,
    StoppingOptions,
    given,
)

_MAX_BIAS = 100
_RANGES: dict[str, dict[str, tuple[float, float]]] = {
    "sampling": {
        "temperature": (0, 100),
        "top_p": (0, 1),
        "top_k": (0, inf),
        "min_p": (0, 1),
        "repetition_penalty": (0.01, 100),
        "frequency_penalty": (-100, 100),
        "presence_penalty": (-100, 100),
    },
    "stopping": {"max_tokens": (1, inf), "min_tokens": (0, inf), "max_reasoning_tokens": (0, inf)},
    "output": {
        "min_chunk_tokens": (0, inf),
        "logprobs": (0, limits.LOGPROBS),
        "prompt_logprobs": (0, limits.LOGPROBS),
    },
}
# At 0 these ask for nothing, and many callers send every field.
_OFF_AT_ZERO = ("min_p", "frequency_penalty", "presence_penalty")
_ROLE_OF_FIELD = {
    "reasoning": Role.ASSISTANT,
    "tool_calls": Role.ASSISTANT,
    "tool_call_id": Role.TOOL,
}
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


def validate(request: Request, model: ServedModel, max_tokens_cap: int | None) -> None:
    """Check all that shows without parsing a field's JSON, rendering or tokenizing."""
    check_model_name(request.model, model)
    check_options(request, model.vocab_size)
    for capability, field in _request_needs(request):
        require(capability, field, model)
    limits.check_size("cache_salt", request.cache_salt, limits.CACHE_SALT_CHARACTERS, "characters")
    if request.n is not None:
        check_range("n", request.n, 1, model.max_choices)
    if max_tokens_cap and (least := request.stopping.min_tokens or 0) > max_tokens_cap:
        message = f"is {least}, above this server's cap of {max_tokens_cap} tokens"
        raise invalid("stopping.min_tokens", message)
    if request.adapter and request.adapter not in (usable := model.adapters_for(request.tenant)):
        known = ", ".join(sorted(usable)) or "none"
        message = f"there is no adapter {request.adapter!r}; this server has {known}"
        raise CallError(Reason.UNKNOWN_ADAPTER, message, field="adapter")
    _check_input(request, model, "prompt, chat, tokens")
    if request.constrained:
        _check_constraint(request)


def validate_scoring(request: ScoreRequest, model: ServedModel) -> None:
    require(Capability.SCORE, "candidates", model)
    validate(request, model, None)
    if not request.candidates:
        raise invalid("candidates", "is empty; send at least one text")
    limits.check_size("candidates", request.candidates, limits.CANDIDATES)


def validate_tokenization(request: Request, model: ServedModel) -> None:
    check_model_name(request.model, model)
    require(Capability.TOKENIZE, request.input_field, model)
    _check_input(request, model, "prompt, chat")


def validate_detokenization(request: DetokenizeRequest, model: ServedModel) -> None:
    check_model_name(request.model, model)
    require(Capability.TOKENIZE, "token_ids", model)
    check_token_ids("token_ids", request.token_ids, model.vocab_size)
    pieces = model.vocabulary.pieces
    hidden = () if request.keep_special_tokens else model.vocabulary.special_ids
    size = sum(len(pieces[token]) for token in request.token_ids if token not in hidden)
    limits.check_response(size, "send fewer tokens")


def check_prompt_ids(field: str, ids: Collection[int], model: ServedModel) -> None:
    """Check a prompt as the engine will get it. A tokenizer can have more tokens than its model."""
    if not ids:
        raise invalid(field, "is empty and has no BOS to start from; send some text, or add_bos")
    check_token_ids(field, ids, model.vocab_size)


def check_model_name(requested: str, model: ServedModel) -> None:
    if requested and requested != model.name:
        message = f"this server holds {model.name!r}, not {requested!r}"
        raise CallError(Reason.UNKNOWN_MODEL, message, field="model")


def require(capability: Capability, field: str, model: ServedModel) -> None:
    if capability not in model.capabilities:
        if capability is Capability.TOOLS and model.gives_tokens:
            message = "this model has no known format for tool calls; see --tool-format"
            raise CallError(Reason.UNSUPPORTED, message, field=field)
        raise model.unsupported(field, f"lacks the {capability} capability")


def check_options(options: Options, vocab_size: float = inf) -> None:
    """Check `sampling`, `stopping` and `output`, whether a caller or the operator set them."""
    for section, ranges in _RANGES.items():
        for name, value in vars(getattr(options, section)).items():
            if value is not None and name in ranges:
                check_range(f"{section}.{name}", value, *ranges[name])

    sampling, stopping = options.sampling, options.stopping
    if sampling.top_p == 0:
        raise invalid("sampling.top_p", "must be above 0; 1 turns it off")
    limits.check_size("sampling.logit_bias", sampling.logit_bias, limits.LOGIT_BIAS_ENTRIES)
    check_token_ids("sampling.logit_bias", sampling.logit_bias, vocab_size)
    for token, bias in sampling.logit_bias.items():
        check_range(f"sampling.logit_bias[{token}]", bias, -_MAX_BIAS, _MAX_BIAS)

    check_stop_sequences("stopping.sequences", stopping.sequences)
    limits.check_size("stopping.token_ids", stopping.token_ids, limits.STOP_TOKEN_IDS)
    check_token_ids("stopping.token_ids", stopping.token_ids, vocab_size)
    if (stopping.min_tokens or 0) > (stopping.max_tokens or inf):
        message = f"is {stopping.min_tokens}, above max_tokens of {stopping.max_tokens}"
        raise invalid("stopping.min_tokens", message)


def check_stop_sequences(field: str, sequences: Collection[str]) -> None:
    limits.check_size(field, sequences, limits.STOP_SEQUENCES)
    for index, sequence in enumerate(sequences):
        if not sequence:
            raise invalid(f"{field}[{index}]", "is empty")
        encoded = sequence.encode()
        limits.check_size(f"{field}[{index}]", encoded, limits.STOP_SEQUENCE_BYTES, "bytes")


def check_token_ids(field: str, ids: Collection[int], vocab_size: float) -> None:
    # A Python loop lets go of the GIL on the way; `min` and `max` over millions of ids would not.
    for token in ids:
        if not 0 <= token < vocab_size:
            raise invalid(field, f"token id {token} is outside the vocabulary of {vocab_size}")


def check_totals(messages: Collection[Any]) -> None:
    """An API may call this on its own form of the messages, before it converts them."""
    calls = sum(len(message.tool_calls) for message in messages)
    limits.check_count("chat.messages", calls, limits.TOOL_CALLS, "tool calls")
    parts = sum(len(message.parts) for message in messages)
    limits.check_count("chat.messages", parts, limits.PARTS, "parts")


def option_needs(options: Options) -> Iterator[tuple[Capability, str]]:
    """Yield each capability that the options need, with the field that needs it."""
    for name, value in given(options.sampling).items():
        if value or name not in _OFF_AT_ZERO:
            yield Capability(name), f"sampling.{name}"
    stopping, output = options.stopping, options.output
    needs = [
        (stopping.min_tokens, Capability.MIN_TOKENS, "stopping.min_tokens"),
        (stopping.token_ids, Capability.STOP_TOKEN_IDS, "stopping.token_ids"),
        (stopping.suppress_eos, Capability.SUPPRESS_EOS, "stopping.suppress_eos"),
        (output.keep_special_tokens, Capability.TOKEN_IDS, "output.keep_special_tokens"),
        (output.logprobs is not None, Capability.LOGPROBS, "output.logprobs"),
        (output.prompt_logprobs is not None, Capability.PROMPT_LOGPROBS, "output.prompt_logprobs"),
    ]
    yield from ((capability, field) for used, capability, field in needs if used)


def _request_needs(request: Request) -> Iterator[tuple[Capability, str]]:
    yield from option_needs(request)
    chat, leaves_open = request.chat or Chat(), Capability.CONTINUE_FINAL_MESSAGE
    # A chat loses whole turns, which takes only counting, but a text is cut between tokens.
    cuts = Capability.TOKEN_COUNTS if request.chat else Capability.TOKENIZE
    needs = [
        (request.tokens, Capability.TOKEN_IDS, "tokens"),
        (request.add_bos is not None, Capability.TOKEN_IDS, "add_bos"),
        (request.prompt_only, Capability.TOKEN_IDS, "stopping.max_tokens"),
        (request.truncation, cuts, "truncation"),
        (request.constraint, Capability.CONSTRAINTS, "constraint"),
        (request.cache_salt, Capability.CACHE_SALT, "cache_salt"),
        ((request.n or 1) > 1, Capability.N, "n"),
        (chat.must_call, Capability.TOOLS, "chat.tool_choice"),
        (chat.must_call, Capability.CONSTRAINTS, "chat.tool_choice"),
        (chat.enforces_tools, Capability.CONSTRAINTS, "chat.tools"),
        (chat.continue_final_message, leaves_open, "chat.continue_final_message"),
        (chat.add_generation_prompt is False, leaves_open, "chat.add_generation_prompt"),
    ]
    yield from ((capability, field) for used, capability, field in needs if used)


def _check_input(request: Request, model: ServedModel, choices: str) -> None:
    if request.add_bos and model.vocabulary.bos_id is None:
        raise invalid("add_bos", "this model has no BOS token")
    if request.chat:
        model.require_task(None)
        _check_chat(request.chat, model)
        _check_images(request, [field for field, _ in request.chat.images()], model)
    elif request.tokens:
        check_token_ids("tokens.ids", request.tokens.ids, model.vocab_size)
    elif request.prompt is None:
        raise invalid("input", f"is not set; send one of {choices}")


def _check_chat(chat: Chat, model: ServedModel) -> None:
    if chat.tools:
        require(Capability.TOOLS, "chat.tools", model)
    if chat.template_args_json:
        require(Capability.TOKEN_IDS, "chat.template_args_json", model)
    if not chat.messages:
        raise invalid("chat.messages", "is empty; send at least one message")
    limits.check_size("chat.messages", chat.messages, limits.MESSAGES)
    check_totals(chat.messages)
    if chat.add_generation_prompt and chat.continue_final_message:
        raise invalid("chat.add_generation_prompt", "cannot be true with continue_final_message")
    for index, message in enumerate(chat.messages):
        field = f"chat.messages[{index}]"
        if message.tool_calls or message.role is Role.TOOL:
            require(Capability.TOOLS, field, model)
        if not message.role:
            raise invalid(f"{field}.role", "is not set")
        if message.parts and message.content:
            raise invalid(f"{field}.parts", "cannot be set with `content`; make that a text part")
        for place, part in enumerate(message.parts):
            if part.text is None and not part.image:
                raise invalid(f"{field}.parts[{place}]", "is empty; set text or image")
        for name, owner in _ROLE_OF_FIELD.items():
            if getattr(message, name) and message.role is not owner:
                raise invalid(f"{field}.{name}", f"is only for ROLE_{owner.name}")
        for place, call in enumerate(message.tool_calls):
            _check_tool_name(f"{field}.tool_calls[{place}].name", call.name)
            if call.withdrawn:
                raise invalid(f"{field}.tool_calls[{place}]", "was withdrawn; leave it out")
    _check_tools(chat)
    if Capability.CHAT not in model.capabilities:
        hint = "this model has no chat template; send `prompt`, or set --chat-template"
        raise CallError(Reason.NO_CHAT_TEMPLATE, hint, field="chat")


def _check_images(request: Request, fields: list[str], model: ServedModel) -> None:
    if not fields:
        return
    if Capability.IMAGES not in model.capabilities:
        message = f"{model.name} takes no images on this server; send only text"
        raise CallError(Reason.UNSUPPORTED, message, field=fields[0])
    limits.check_size("chat.messages", fields, limits.IMAGES, "images")
    if request.output.prompt_logprobs is not None:
        raise invalid("output.prompt_logprobs", "cannot be set with images, which have none")


def _check_tools(chat: Chat) -> None:
    limits.check_size("chat.tools", chat.tools, limits.TOOLS)
    names, chosen = [tool.name for tool in chat.tools], chat.tool_choice.name
    for index, name in enumerate(names):
        _check_tool_name(f"chat.tools[{index}].name", name)
        if name in names[:index]:
            raise invalid(f"chat.tools[{index}].name", "is also that of an earlier tool")
    if chosen is not None and chosen not in names:
        raise invalid("chat.tool_choice.name", f"{chosen!r} is not one of the chat's tools")
    if chat.must_call and not names:
        raise invalid("chat.tool_choice.mode", "requires a call, but the chat has no tools")


def _check_tool_name(field: str, name: str) -> None:
    if not _TOOL_NAME.fullmatch(name):
        raise invalid(field, 'must be 1 to 128 letters, digits, "_", "-" or "."')


def check_grammar_decides_end(stopping: StoppingOptions) -> None:
    for name in ("min_tokens", "suppress_eos"):
        if getattr(stopping, name):
            raise invalid(f"stopping.{name}", "cannot be set where a constraint decides the end")


def _check_constraint(request: Request) -> None:
    check_grammar_decides_end(request.stopping)
    if not (constraint := request.constraint):
        return
    if request.chat and request.chat.must_call:
        raise invalid("constraint", "is for text, but `tool_choice` leaves no room for any")
    if constraint.choices and not constraint.choices.values:
        raise invalid("constraint.choices", "is empty; send at least one value")
    if not (kinds := given(constraint)):
        raise invalid("constraint", "is empty; set json_schema, regex, choices or lark_grammar")
    [(kind, source)] = kinds.items()
    field = f"constraint.{kind}"
    # Each choice counts for one more byte, so that empty ones are bounded too.
    text = "|".join(constraint.choices.values) if constraint.choices else source
    limits.check_size(field, text.encode(), limits.CONSTRAINT_BYTES, "bytes")
    if constraint.regex:
        limits.check_size(field, text, limits.REGEX_CHARACTERS, "characters")
        if (len(text) - len(text.rstrip("\\"))) % 2:
            raise invalid(field, "ends in the middle of an escape")


def check_range(field: str, value: float, low: float, high: float = inf) -> None:
    # This is written so that NaN, which fails every comparison, is refused.
    if not low <= value <= high:
        expected = f"{low} or more" if high == inf else f"from {low} to {high}"
        raise invalid(field, f"must be {expected}, not {value}")
