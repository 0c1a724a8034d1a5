"""Send ordinary, invalid, cancelled and costly requests, and note what becomes of them."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

import grpc

from benchmarks.soak import costly
from benchmarks.soak.server import Server, token_of
from benchmarks.wire import Refused
from tokenwire import AsyncClient, TokenwireError
from tokenwire.v1.generation_pb2_grpc import GenerationServiceStub

TENANT = "small"  # All are one tenant, so that fair shares do not hide what a request costs.
_HTTP_RETRY_MS = 50
_HANG_SECONDS, _ABANDON_SECONDS = 300, 0.5
_WORDS = ("river", "seven", "naïve", "🦩", "the", "of", "code", "野家", "why", "\n")
_VARIETIES: list[costly.Options] = [
    {},
    {"temperature": 0},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.05},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5},
    {"stop": [".", " the"], "echo": True},
    {"min_chunk_tokens": 4, "priority": 1},
    {"json_schema": {"type": "array", "items": {"type": "integer"}}},
]
_MISTAKES: list[costly.Options] = [
    {"top_p": 2},
    {"logit_bias": {10**7: 1}},
    {"adapter": "absent"},
    {"prompt": "word " * 9000, "messages": None},
    {"resume": {"resume_token": "nonsense"}},
]
# Requests take these kinds in turn. The last is costly only in a run that has such requests.
_KINDS = ("invalid", "left early", "left late", *["complete"] * 2, *["stream"] * 4, "costly")


@dataclass
class Load:
    server: Server
    client: AsyncClient
    costly_stub: GenerationServiceStub | None  # Costly requests come over another connection.
    outcomes: Counter[str] = field(default_factory=Counter)
    worst_gap: float = (
        0  # This is the longest wait for a token of an ordinary stream but its first.
    )
    refusal_seconds: defaultdict[str, list[float]] = field(
        default_factory=lambda: defaultdict(list)
    )

    async def send(self, numbers: range, callers: int) -> None:
        pending = iter(numbers)

        async def keep_calling() -> None:
            for number in pending:
                self.outcomes[await self._until_admitted(number)] += 1

        await asyncio.gather(*(keep_calling() for _ in range(callers)))

    async def _until_admitted(self, number: int) -> str:
        chance, kind = random.Random(number), _KINDS[number % len(_KINDS)]
        if kind == "costly" and self.costly_stub:
            kind = chance.choice([*costly.KINDS, *costly.SCORES, *costly.LISTS])
            call = partial(
                self._list_call if kind in costly.LISTS else self._costly_call, kind, number
            )
        else:
            options = {"seed": number, "timeout": _HANG_SECONDS, **_ordinary_request(kind, chance)}
            call = partial(self._ordinary_call, kind, options)
        while isinstance(outcome := await call(), int):
            self.outcomes["queue full, sent again"] += 1
            await asyncio.sleep(outcome / 1000 * chance.uniform(1, 20))
        return outcome

    async def _costly_call(self, kind: str, number: int) -> str | int:
        """Return the outcome, or the milliseconds to wait if the queue is full."""
        assert self.costly_stub
        sent, refused = time.monotonic(), costly.REFUSED_AT_ONCE | costly.REFUSED_AFTER_WORK
        timeout = _ABANDON_SECONDS if kind in costly.ABANDONED else _HANG_SECONDS
        options = {
            "timeout": timeout,
            "metadata": [("authorization", f"Bearer {token_of(TENANT)}")],
        }
        try:
            if kind in costly.SCORES:
                await self.costly_stub.Score(costly.SCORES[kind], **options)
            else:
                async for _ in self.costly_stub.Generate(costly.KINDS[kind](number), **options):
                    pass
        except grpc.aio.AioRpcError as error:
            if retry_ms := error.trailing_metadata().get("grpc-retry-pushback-ms"):
                return int(retry_ms)
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED and kind in costly.ABANDONED:
                return "costly, abandoned"
            if error.code() is not grpc.StatusCode.INVALID_ARGUMENT:
                return f"FAILED: {kind} got {error.code().name}"
            self.refusal_seconds[kind].append(time.monotonic() - sent)
            return "costly, refused"
        return f"FAILED: {kind} was accepted" if kind in refused else "costly, answered"

    async def _list_call(self, kind: str, _: int) -> str | int:
        prompts, is_valid = costly.LISTS[kind]
        body = {"prompt": prompts, "max_tokens": 2}
        try:
            answer = await self.server.post(TENANT, "/v1/completions", body)
        except Refused as error:
            if error.status == 429:
                return _HTTP_RETRY_MS
            return "costly, refused" if error.status == 400 and not is_valid else f"FAILED: {kind}"
        return "costly, answered" if len(answer["choices"]) == len(prompts) else f"FAILED: {kind}"

    async def _ordinary_call(self, kind: str, request: costly.Options) -> str | int:
        try:
            return await self._read(kind, request)
        except TokenwireError as error:
            if error.reason == "QUEUE_FULL":
                return int(error.metadata["retry_ms"])
            expected = kind == "invalid" and error.code.name in ("INVALID_ARGUMENT", "NOT_FOUND")
            return "invalid" if expected else f"FAILED: {kind} got {error.code.name}"

    async def _read(self, kind: str, request: costly.Options) -> str:
        if kind == "complete":
            answer = await self.client.complete(**request)
            return "answered" if answer.finish_reason else "FAILED: cut"
        async with aclosing(self.client.generate(**request)) as stream:
            if kind == "left early":  # That is before the first message, so mostly in the queue.
                try:
                    await asyncio.wait_for(anext(stream), 0.2)
                except TimeoutError:
                    return "cancelled"
            last = None
            async for chunk in stream:
                if not chunk.token_ids:
                    continue
                if kind.startswith("left"):
                    return "cancelled"
                now = time.monotonic()
                if last and "min_chunk_tokens" not in request:
                    self.worst_gap = max(self.worst_gap, now - last)
                last = now
        if kind == "invalid" or not chunk.finish_reason:
            return f"FAILED: {kind} was cut or accepted"
        return "answered"


def _ordinary_request(kind: str, chance: random.Random) -> costly.Options:
    text = " ".join(chance.choices(_WORDS, k=chance.randint(1, 6)))
    chat = {"messages": [{"role": "system", "content": ""}, {"role": "user", "content": text}]}
    request = chance.choice([{"prompt": text}] * 3 + [chat]) | chance.choice(_VARIETIES)
    request |= {"max_tokens": chance.randint(1, 12)}
    if kind == "invalid":
        request |= chance.choice(_MISTAKES)
    elif kind.startswith("left"):
        request |= {"max_tokens": 200, "suppress_eos": True, "stop": None, "json_schema": None}
    return request
