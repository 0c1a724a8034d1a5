"""One call as gRPC and HTTP spell it, and the time that a server takes for it."""

import asyncio
import base64
import itertools
import json
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from benchmarks.calls import SAMPLED
from benchmarks.wire import Connection, connect
from tokenwire.v1 import embedding_pb2
from tokenwire.v1 import generation_pb2 as pb

Json: TypeAlias = dict[str, Any]

_SALTS = map(str, itertools.count())


@dataclass(frozen=True)
class Call:
    method: str
    message: Any
    path: str = ""  # HTTP has no such call if this is empty.
    body: Json = field(default_factory=dict)
    callers: int = 1
    cached: bool = True  # If false, it finds nothing of an earlier call in a server's caches.


def generation(
    prompt: Sequence[int] | Json, tokens: int, *, callers: int = 1, cached: bool = False, **own: Any
) -> Call:
    """Stream exactly `tokens` tokens after ids or a chat. `own` has fields of the OpenAI API."""
    fields = {**SAMPLED, "seed": 1, **own}
    sampling, output = (
        {name: fields[name] for name in fields.keys() & kind.DESCRIPTOR.fields_by_name}
        for kind in (pb.Sampling, pb.Output)
    )
    # A grammar decides for itself when the answer may end.
    regex = own.get("grammar", "").removeprefix("root ::= ")
    endless = not (regex or (isinstance(prompt, dict) and prompt.get("tool_choice") == "required"))
    stopping = pb.Stopping(max_tokens=tokens, suppress_eos=endless)
    message = pb.GenerateRequest(
        sampling=sampling, output=output, stopping=stopping, n=own.get("n")
    )
    if regex:
        message.constraint.regex = regex
    # llama-server knows the penalty by another name, and by default looks back only 64 tokens.
    if penalty := own.get("repetition_penalty"):
        fields |= {"repeat_penalty": penalty, "repeat_last_n": 2**15}
    fields |= {"max_tokens": tokens, "ignore_eos": endless, "stream": "prompt_logprobs" not in own}
    if isinstance(prompt, dict):
        message.chat.CopyFrom(_chat(prompt))
        path, body = "/v1/chat/completions", fields | prompt
    else:
        message.tokens.ids.extend(prompt)
        path, body = "/v1/completions", fields | {"prompt": prompt}
    return Call("GenerationService/Generate", message, path, body, callers, cached)


def scoring(prompt: Sequence[int], candidates: Sequence[str]) -> Call:
    message = pb.ScoreRequest(tokens=pb.Tokens(ids=prompt), candidates=candidates)
    return Call("GenerationService/Score", message, cached=False)


def counting(prompt: str | Json) -> Call:
    if isinstance(prompt, str):
        return Call("GenerationService/Tokenize", pb.TokenizeRequest(prompt=prompt))
    message = pb.TokenizeRequest(chat=_chat(prompt))
    return Call("GenerationService/Tokenize", message, "/v1/messages/count_tokens", prompt)


def reranking(query: str, texts: Sequence[str]) -> Call:
    message = embedding_pb2.RerankRequest(query=query, texts=texts)
    body = {"query": query, "documents": texts}
    return Call("EmbeddingService/Rerank", message, "/v1/rerank", body)


def image_part(jpeg: bytes) -> Json:
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _chat(body: Json) -> pb.Chat:
    chat = pb.Chat()
    for message in body["messages"]:
        entry = chat.messages.add(role=f"ROLE_{message['role'].upper()}")
        if isinstance(content := message["content"], str):
            entry.content = content
            continue
        for part in content:
            if part["type"] == "text":
                entry.parts.add(text=part["text"])
            else:
                data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
                entry.parts.add(image=pb.Image(data=data))
    for function in (tool["function"] for tool in body.get("tools", ())):
        named = {key: function[key] for key in ("name", "description")}
        chat.tools.add(**named, parameters_json=json.dumps(function["parameters"]))
        chat.tool_choice.CopyFrom(pb.ToolChoice(mode=f"TOOL_MODE_{body['tool_choice'].upper()}"))
    return chat


async def milliseconds(port: int, call: Call, *, over_http: bool) -> float:
    """Return the time until all the callers have their whole answers."""
    send = _over_http if over_http else _over_grpc
    async with AsyncExitStack() as stack:
        connections = [await stack.enter_async_context(connect(port)) for _ in range(call.callers)]
        start = time.perf_counter()
        answers = await asyncio.gather(*(send(each, call) for each in connections))
        seconds = time.perf_counter() - start
    if set(answers) != {call.body.get("n", 1)}:
        raise RuntimeError(f"the callers of {call.method} got these whole answers: {answers}")
    return seconds * 1000


async def _over_grpc(connection: Connection, call: Call) -> int:
    if not call.cached:
        call.message.cache_salt = next(_SALTS)
    method, request = f"/tokenwire.v1.{call.method}", call.message.SerializeToString()
    messages = [message async for message in connection.grpc_messages(method, request)]
    if not isinstance(call.message, pb.GenerateRequest):
        return len(messages)
    reasons = [pb.GenerateResponse.FromString(each).finish_reason for each in messages]
    return reasons.count(pb.FINISH_REASON_MAX_TOKENS)


async def _over_http(connection: Connection, call: Call) -> int:
    request = f"POST {call.path}"
    body = call.body | ({} if call.cached else {"cache_salt": next(_SALTS), "cache_prompt": False})
    if not body.get("stream"):
        return bool(await connection.http_json(request, body))
    events = connection.http_events(request, body)
    reasons = [choice["finish_reason"] async for event in events for choice in event["choices"]]
    return reasons.count("length")
