"""The requests of `/v1/responses`. Nothing is stored, so each brings its whole conversation."""

import msgspec

from tokenwire_server.api.http import constraints
from tokenwire_server.api.http.chats import ChatBuilder, Turn
from tokenwire_server.api.http.content import content_of, text_of
from tokenwire_server.api.http.fields import Fields, Int32
from tokenwire_server.api.http.openai.response_events import ResponseReply
from tokenwire_server.api.http.openai.tools import called_name, read_tools
from tokenwire_server.api.http.replies import Json, Translation
from tokenwire_server.api.http.requests import RequestBuilder
from tokenwire_server.core import limits
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import Role

_STATELESS = "this server stores nothing; send the whole conversation as input"
_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
# A response repeats these from its request, or else gives these values.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "reasoning")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}


def translate(body: Fields, model: ServedModel) -> Translation:
    repeated = _encode_repeated(body)
    builder = RequestBuilder(body, model)
    chat = ChatBuilder(builder, "input")
    for name in ("previous_response_id", "conversation", "prompt", "background"):
        body.refuse(name, _STATELESS)
    body.refuse("context_management", "is not supported")
    body.take("metadata", dict[str, str])
    _read_options(body, builder)
    namespaced = read_tools(body, chat)
    if isinstance(body.peek("input"), str):
        chat.add_turn(Role.USER, "input", body.need("input", str))
    for item in body.objects("input", limits.MESSAGES + limits.TOOL_CALLS):
        _read_item(item, chat)
    streams = bool(body.take("stream", bool))
    request = chat.build(streams=streams)
    reply = ResponseReply(request, builder, repeated, namespaced, chat.shows_reasoning)
    return Translation([request], builder.sources, reply, streams)


def _encode_repeated(body: Fields) -> Json:
    """They are encoded once, before reading takes them apart, and away from the event loop."""
    given = {name: body.peek(name) for name in _REPEATED if name in body}
    return {name: msgspec.Raw(msgspec.json.encode(v)) for name, v in (_REPEATED | given).items()}


def _read_options(body: Fields, builder: RequestBuilder) -> None:
    builder.read_options()
    text = body.object("text")
    builder.constrain(constraints.of_format(text.object("format")))
    text.refuse("verbosity", "is not supported; ask for it in the instructions", "medium")
    alternatives = body.take("top_logprobs", Int32)
    included = "message.output_text.logprobs" in (body.take("include", list[str]) or ())
    if body.take("logprobs", bool) or included or alternatives:
        builder.set("output.logprobs", alternatives or 0, "top_logprobs")


def _read_item(item: Fields, chat: ChatBuilder) -> None:
    if item.peek("type") == "item_reference":
        raise item.unsupported("type", _STATELESS)
    kind = item.word("type", *_ITEMS, default="message")
    if kind == "function_call_output":
        turn = chat.add_turn(Role.TOOL, item.path, *content_of(item, "output"))
        turn.tool_call_id = item.need("call_id", str)
    elif kind == "function_call":
        turn = _assistant_turn(item, chat)
        chat.add_call(turn, item.need("call_id", str), called_name(item), item, "arguments")
    elif kind == "reasoning":
        # One with neither is encrypted, and only OpenAI can read it.
        if thought := text_of(item, "content") or text_of(item, "summary"):
            _assistant_turn(item, chat).thoughts.append(thought)
    elif (role := item.word("role", "system", "developer", "user", "assistant")) == "assistant":
        _assistant_turn(item, chat).content.append(text_of(item, "content"))
    else:
        chat.add_turn(Role[role.upper()], item.path, *content_of(item, "content"))
    if kind == "message":
        chat.read_beside_content(item)


def _assistant_turn(item: Fields, chat: ChatBuilder) -> Turn:
    """The reasoning, the text and the calls of one turn come as items in a row."""
    if chat.turns and chat.turns[-1].role is Role.ASSISTANT:
        return chat.turns[-1]
    return chat.add_turn(Role.ASSISTANT, item.path)
