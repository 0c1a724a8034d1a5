"""`/v1/messages`, Anthropic's API."""

from collections.abc import Iterator

import msgspec

from tokenwire_server.api.http import constraints, errors
from tokenwire_server.api.http.blocks import Block, BlockReply, Kind
from tokenwire_server.api.http.chats import ChatBuilder, Turn, function_of, is_function
from tokenwire_server.api.http.content import content_of, read_part, text_of
from tokenwire_server.api.http.fields import Fields
from tokenwire_server.api.http.replies import Json, Translation, estimate_mark, named_event, new_id
from tokenwire_server.api.http.requests import RequestBuilder
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import FinishReason, Request, Role, ToolChoice, Usage

_STOP_REASONS = {
    FinishReason.EOS: "end_turn",
    FinishReason.STOP_TOKEN: "end_turn",
    FinishReason.STOP_SEQUENCE: "stop_sequence",
    FinishReason.MAX_TOKENS: "max_tokens",
    FinishReason.CONTEXT_FULL: "model_context_window_exceeded",
    FinishReason.TOOL_CALLS: "tool_use",
}
# Each is the type of a block's deltas, and their field.
_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


def translate(body: Fields, model: ServedModel) -> Translation:
    builder = RequestBuilder(body, model)
    chat = ChatBuilder(builder, "messages")
    builder.read_options()
    config = body.object("output_config")
    builder.constrain(constraints.of_format(config.object("format")))
    chat.read_effort(config, "effort")
    _read_tools(body, chat)
    for message in body.objects("messages", limits.MESSAGES):
        _read_message(message, chat)
        chat.read_beside_content(message)
    streams = bool(body.take("stream", bool))
    prefilled = any(turn.role is Role.ASSISTANT and not turn.calls for turn in chat.turns[-1:])
    request = chat.build(streams=streams, continues=prefilled)
    reply = MessageReply(request, builder.model_name, chat.shows_reasoning)
    return Translation([request], builder.sources, reply, streams)


def _read_tools(body: Fields, chat: ChatBuilder) -> None:
    for tool in body.objects("tools", limits.TOOLS):
        # Anthropic's own tools come with no schema, so a model could not be shown them.
        if is_function(tool) or tool.peek("type") == "custom":
            function = function_of(tool, "custom")
            chat.add_tool(function.need("name", str), function)
    choice = body.object("tool_choice")
    kind = choice.word("type", "auto", "any", "tool", "none", default="auto")
    if kind == "tool":
        chat.tool_choice = ToolChoice(name=choice.need("name", str))
    else:
        chat.choose_mode("required" if kind == "any" else kind)
    name = "disable_parallel_tool_use"
    chat.request.set("single_call", choice.take(name, bool), choice.path_of(name))


def _read_message(message: Fields, chat: ChatBuilder) -> None:
    """Each result of a tool becomes a message of its own."""
    role = Role[message.word("role", "user", "assistant", "system").upper()]
    if not (isinstance(content := message.peek("content"), list) and content):
        chat.add_turn(role, message.path, text_of(message, "content"))
        return
    turn: Turn | None = None
    for block in message.objects("content"):
        kind = block.need("type", str)
        if kind == "tool_result":
            _read_result(block, chat)
            turn = None
            continue
        turn = turn or chat.add_turn(role, message.path)
        if kind == "tool_use":
            chat.add_call(turn, block.need("id", str), block.need("name", str), block, "input")
        elif kind == "thinking":
            turn.thoughts.append(block.need("thinking", str))
        elif kind != "redacted_thinking":  # Only Anthropic can read that.
            turn.content.append(read_part(block, kind))


def _read_result(block: Fields, chat: ChatBuilder) -> None:
    content = content_of(block, "content")
    if block.take("is_error", bool):  # No chat template has a mark for a tool that failed.
        text = content.pop(0) if content and isinstance(content[0], str) else ""
        content.insert(0, f"Error: {text}")
    chat.add_turn(Role.TOOL, block.path, *content).tool_call_id = block.need("tool_use_id", str)


class MessageReply(BlockReply):
    heartbeat = named_event({"type": "ping"})

    def __init__(self, request: Request, model_name: str, shows_reasoning: bool) -> None:
        super().__init__(request, shows_reasoning=shows_reasoning)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._head["model"] = model_name

    def last_events(self, usage: Usage) -> bytes:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": _usage(usage)}
        return named_event(delta) + named_event({"type": "message_stop"})

    def error_events(self, error: CallError) -> bytes:
        return named_event(errors.for_anthropic(error))

    def _began(self, usage: Usage) -> Iterator[Json]:
        counts = _usage(usage._replace(completion_tokens=0))
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": counts}
        yield {"type": "message_start", "message": self._head | empty}

    def _opened(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def _written(self, block: Block, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        delta = {"type": kind, field: text}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def _finished(self, usage: Usage) -> Json:
        content = list(map(_content, self.blocks))
        return self._head | {"content": content, **self._stop(), "usage": _usage(usage)}

    def _stop(self) -> Json:
        reason, sequence = self.ending.reason, self.ending.stop_sequence
        return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": sequence or None}


def _content(block: Block) -> Json:
    if block.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind is Kind.TEXT:
        return {"type": "text", "text": block.text}
    arguments = msgspec.Raw((block.text or "{}").encode())
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}


def _usage(usage: Usage) -> Json:
    """Here, the input does not include what was cached."""
    return estimate_mark(usage) | {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }
