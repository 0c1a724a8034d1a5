"""Send ordinary, invalid, cancelled and costly requests, and note what becomes of them."""

import asyncio
import random
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from benchmarks.soak import costly
from tokenwire import AsyncClient, TokenwireError

_HANG_SECONDS = 300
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
    client: AsyncClient
    with_costly: bool = False
    outcomes: Counter[str] = field(default_factory=Counter)
    worst_gap: float = (
        0  # This is the longest wait for a token of an ordinary stream but its first.
    )
    refusal_seconds: list[float] = field(default_factory=list)

    async def send(self, numbers: range, callers: int) -> None:
        pending = iter(numbers)

        async def keep_calling() -> None:
            for number in pending:
                self.outcomes[await self._until_admitted(number)] += 1

        await asyncio.gather(*(keep_calling() for _ in range(callers)))

    async def _until_admitted(self, number: int) -> str:
        chance, kind = random.Random(number), _KINDS[number % len(_KINDS)]
        request = _ordinary_request(kind, chance)
        if kind == "costly" and self.with_costly:
            kind = chance.choice(list(costly.KINDS))
            request = costly.KINDS[kind](number)
        request = {"seed": number, "timeout": _HANG_SECONDS} | request
        while True:
            sent = time.monotonic()
            try:
                return await self._call(kind, request)
            except TokenwireError as error:
                if error.reason != "QUEUE_FULL":
                    if kind in costly.REFUSED_AT_ONCE:
                        self.refusal_seconds.append(time.monotonic() - sent)
                    return _outcome_of(error, kind, request)
                self.outcomes["queue full, sent again"] += 1
                await asyncio.sleep(int(error.metadata["retry_ms"]) / 1000 * chance.uniform(1, 20))

    async def _call(self, kind: str, request: dict[str, Any]) -> str:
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
                if last and kind not in costly.KINDS and "min_chunk_tokens" not in request:
                    self.worst_gap = max(self.worst_gap, now - last)
                last = now
        if kind == "invalid" or kind in costly.REFUSED_AT_ONCE or not chunk.finish_reason:
            return f"FAILED: {kind} was cut or accepted"
        return "costly, answered" if kind in costly.KINDS else "answered"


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


def _outcome_of(error: TokenwireError, kind: str, request: costly.Options) -> str:
    if error.code.name == "DEADLINE_EXCEEDED" and request["timeout"] < _HANG_SECONDS:
        return "costly, abandoned"
    if error.code.name in ("INVALID_ARGUMENT", "NOT_FOUND") and kind in ("invalid", *costly.KINDS):
        return "invalid" if kind == "invalid" else "costly, refused"
    return f"FAILED: {kind} got {error.code.name}"
