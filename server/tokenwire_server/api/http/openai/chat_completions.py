"""`/v1/chat/completions`."""

from collections.abc import Iterator, Sequence

from tokenwire_server.api.http.chats import REASONING_FIELDS, ChatBuilder, function_of
from tokenwire_server.api.http.content import content_of
from tokenwire_server.api.http.fields import Fields, Int32
from tokenwire_server.api.http.openai import logprobs
from tokenwire_server.api.http.openai.choices import (
    ChoicesReply,
    finish_reason,
    read_shared_options,
)
from tokenwire_server.api.http.openai.tools import read_tools
from tokenwire_server.api.http.replies import Json, Translation
from tokenwire_server.api.http.requests import RequestBuilder
from tokenwire_server.core import limits
from tokenwire_server.core.errors import invalid
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import Delta, Role, ToolCall, Usage


def translate(body: Fields, model: ServedModel) -> Translation:
    builder = RequestBuilder(body, model)
    streams = read_shared_options(builder)
    alternatives = body.take("top_logprobs", Int32)
    if body.take("logprobs", bool):
        builder.set("output.logprobs", alternatives or 0, "top_logprobs")
    elif alternatives:
        raise invalid("top_logprobs", "needs logprobs to be true")
    chat = read_chat(builder)
    request = chat.build(streams=streams)
    return Translation(
        [request], builder.sources, ChatReply(builder, chat.shows_reasoning), streams
    )


def read_chat(builder: RequestBuilder) -> ChatBuilder:
    body, chat = builder.body, ChatBuilder(builder, "messages")
    read_tools(body, chat)
    for message in body.objects("messages", limits.MESSAGES):
        _read_message(message, chat)
    return chat


def _read_message(message: Fields, chat: ChatBuilder) -> None:
    role = message.word("role", "system", "developer", "user", "assistant", "tool")
    content = (*content_of(message, "content"), message.take("refusal", str) or "")
    turn = chat.add_turn(Role[role.upper()], message.path, *content)
    turn.tool_call_id = message.take("tool_call_id", str) or ""
    for call in message.objects("tool_calls", limits.TOOL_CALLS):
        call_id, function = call.take("id", str) or "", function_of(call)
        chat.add_call(turn, call_id, function.need("name", str), function, "arguments")
    chat.read_beside_content(message)


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, builder: RequestBuilder, shows_reasoning: bool) -> None:
        super().__init__(builder)
        self._shows_reasoning = shows_reasoning
        self._begun: set[int] = set()
        self._lost_a_call: set[int] = set()

    def whole(self, choices: Sequence[Delta], usage: Usage) -> Json:
        whole = super().whole(choices, usage)
        if self.gives_prompt_logprobs:
            entries = choices[0].prompt_logprobs
            whole["prompt_logprobs"] = logprobs.for_prompt(entries, self.vocabulary)
        return whole

    def _streamed(self, delta: Delta) -> Iterator[Json]:
        if (index := delta.choice) not in self._begun:
            self._begun.add(index)
            opening = {"role": "assistant", "content": ""}
            yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
        news = self._reasoning(delta)
        if delta.text:
            news["content"] = delta.text
        if calls := [call for call in delta.tool_calls if not call.withdrawn]:
            news["tool_calls"] = [{"index": call.index, **_call(call)} for call in calls]
        if len(calls) < len(delta.tool_calls):
            self._lost_a_call.add(index)
        if news or delta.ending or (delta.logprobs and self.gives_logprobs):
            yield self._framed(delta, "delta", news)

    def _choice(self, answer: Delta) -> Json:
        content = answer.text or (None if answer.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if answer.tool_calls:
            message["tool_calls"] = list(map(_call, answer.tool_calls))
        return self._framed(answer, "message", message | self._reasoning(answer))

    def _framed(self, delta: Delta, name: str, content: Json) -> Json:
        reason, scores = finish_reason(delta.ending), None
        # To this API, a call is left unfinished only by a limit on length.
        if reason and delta.choice in self._lost_a_call:
            reason = "length"
        if self.gives_logprobs:
            scores = {
                "content": logprobs.for_chat(delta.logprobs, self.vocabulary),
                "refusal": None,
            }
        return {"index": delta.choice, name: content, "logprobs": scores, "finish_reason": reason}

    def _reasoning(self, delta: Delta) -> Json:
        shown = delta.reasoning and self._shows_reasoning
        return dict.fromkeys(REASONING_FIELDS, delta.reasoning) if shown else {}


def _call(call: ToolCall) -> Json:
    """Clients join each string that a call's deltas repeat, so only the first has its name."""
    if not call.name:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
