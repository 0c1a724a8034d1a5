"""Which capabilities a request needs of the backend, each with the field that needs it."""

from collections.abc import Iterator

from tokenwire.v1 import generation_pb2 as pb

# At 0 these ask for nothing, and many callers send every field.
_OFF_AT_ZERO = ("min_p", "frequency_penalty", "presence_penalty")


def option_needs(options: pb.GenerateRequest | pb.Defaults) -> Iterator[tuple[str, str]]:
    for field, value in options.sampling.ListFields():
        if value or field.name not in _OFF_AT_ZERO:
            yield field.name, f"sampling.{field.name}"
    if options.stopping.min_tokens:
        yield "min_tokens", "stopping.min_tokens"
    if options.stopping.token_ids:
        yield "stop_token_ids", "stopping.token_ids"
    if options.stopping.suppress_eos:
        yield "suppress_eos", "stopping.suppress_eos"
    if options.output.keep_special_tokens:
        yield "token_ids", "output.keep_special_tokens"
    for name in ("logprobs", "prompt_logprobs"):
        if options.output.HasField(name):
            yield name, f"output.{name}"


def request_needs(request: pb.GenerateRequest) -> Iterator[tuple[str, str]]:
    yield from option_needs(request)
    for field in filter(request.HasField, ("tokens", "add_bos")):
        yield "token_ids", field
    if request.truncation:
        # A chat loses whole turns, which takes only counting; a text is cut between tokens.
        yield "token_counts" if request.HasField("chat") else "tokenize", "truncation"
    if request.HasField("constraint"):
        yield "constraints", "constraint"
    if request.cache_salt:
        yield "cache_salt", "cache_salt"
    if request.n > 1:
        yield "n", "n"
    chat = request.chat
    if chat.tool_choice.name or chat.tool_choice.mode == pb.TOOL_MODE_REQUIRED:
        yield "tools", "chat.tool_choice"
        yield "constraints", "chat.tool_choice"
    if chat.continue_final_message:
        yield "continue_final_message", "chat.continue_final_message"
    if chat.HasField("add_generation_prompt") and not chat.add_generation_prompt:
        yield "continue_final_message", "chat.add_generation_prompt"


def chat_needs(chat: pb.Chat) -> Iterator[tuple[str, str]]:
    """What it takes even to write the prompt."""
    if chat.tools:
        yield "tools", "chat.tools"
    if chat.template_args_json:
        yield "token_ids", "chat.template_args_json"
    for index, message in enumerate(chat.messages):
        if message.tool_calls or message.role == pb.ROLE_TOOL:
            yield "tools", f"chat.messages[{index}]"
