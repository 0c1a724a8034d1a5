"""Send a translated request's answer, as a stream or whole."""

import asyncio
import time
from collections import defaultdict
from functools import partial

import msgspec

from tokenwire_server.api.http import prompts
from tokenwire_server.api.http.exchange import Exchange
from tokenwire_server.api.http.replies import Reply, Translation
from tokenwire_server.core import limits
from tokenwire_server.core.types import Chunk, Delta, Usage, merge
from tokenwire_server.service.service import Service
from tokenwire_server.service.stream import HEARTBEAT_SECONDS
from tokenwire_server.telemetry.record import Record

_LOGPROB_BYTES = 64  # A token or an alternative takes about this much JSON.


async def stream(service: Service, call: Translation, record: Record, exchange: Exchange) -> None:
    reply, last_sent, usage = call.reply, -HEARTBEAT_SECONDS, None

    async def deliver(chunk: Chunk) -> None:
        nonlocal last_sent, usage
        events, now, usage = reply.events(chunk), time.monotonic(), chunk.usage
        # The tokens of a long tool call release nothing, so the service sees no silence then.
        if chunk.progress or (not events and now - last_sent >= HEARTBEAT_SECONDS):
            events += reply.heartbeat
        if events:
            last_sent = now
            await exchange.send_events(events)
        if chunk.delta.logprobs or chunk.delta.prompt_logprobs:
            await asyncio.sleep(0)  # A backlog of them must not hold up other calls.

    await prompts.answer(service, call.requests, record, deliver)
    assert usage
    await exchange.send_last_events(reply.last_events(usage))


async def whole(service: Service, call: Translation, record: Record, exchange: Exchange) -> None:
    choices, size, usage = defaultdict[int, list[Delta]](list), 0, None
    copies = call.requests[0].n or 1  # Each choice may repeat its prompt's logprobs.

    async def deliver(chunk: Chunk) -> None:
        nonlocal size, usage
        delta, usage = chunk.delta, chunk.usage
        choices[delta.choice].append(delta)
        size += len(delta.text) + len(delta.reasoning)
        size += sum(len(each.arguments) for each in delta.tool_calls)
        size += sum(_LOGPROB_BYTES * (1 + len(e.best_ids)) for e in delta.logprobs)
        size += sum(_LOGPROB_BYTES * (1 + len(e.best_ids)) for e in delta.prompt_logprobs) * copies
        limits.check_response(size, "set stream to true", over_http=True)

    await prompts.answer(service, call.requests, record, deliver)
    assert usage
    encode = partial(_encode, call.reply, choices, usage)
    await exchange.send_json(await service.offload(encode, size, record))


def _encode(reply: Reply, choices: dict[int, list[Delta]], usage: Usage) -> bytes:
    answers = [merge(choices[index]) for index in sorted(choices)]
    return msgspec.json.encode(reply.whole(answers, usage))
