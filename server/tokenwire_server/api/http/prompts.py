"""Answer a list of prompts as if they were the choices of one request."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.types import Chunk, Request, Usage
from tokenwire_server.service.service import Service
from tokenwire_server.telemetry.record import Record

Deliver: TypeAlias = Callable[[Chunk], Awaitable[None]]


async def answer(
    service: Service, requests: list[Request], record: Record, deliver: Deliver
) -> None:
    """Deliver each chunk. The list is emptied, since a request can be far larger than its job."""
    if len(requests) > 1:
        await _PromptList(service, requests, record, deliver).answer()
        return
    async with service.generate(requests.pop(), record) as chunks:
        async for chunk in chunks:
            await deliver(chunk)


class _PromptList:
    """Each prompt is a call of its own. No more are open at once than fill the slots, so a long
    list neither overflows the queue nor keeps other callers waiting behind all of it."""

    def __init__(
        self, service: Service, requests: list[Request], record: Record, deliver: Deliver
    ) -> None:
        self._service, self._record, self._deliver = service, record, deliver
        self._choices = max(requests[0].n or 1, 1)
        self._waiting = list(enumerate(requests))[::-1]
        requests.clear()
        self._total = Usage(0, 0, 0, 0, estimated=False)

    async def answer(self) -> None:
        at_once = max(self._service.model.info.max_concurrent // self._choices, 1)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(at_once, len(self._waiting))):
                    group.create_task(self._take_prompts())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _take_prompts(self) -> None:
        while self._waiting:
            index, request = self._waiting.pop()
            try:
                if index:
                    await self._answer_a_later_one(index, request)
                else:
                    await self._answer_one(index, request, self._record)
            except CallError as error:
                if error.field.partition(".")[0] in ("prompt", "tokens"):
                    error.field = f"prompt[{index}]"
                raise

    async def _answer_a_later_one(self, index: int, request: Request) -> None:
        """It waits for room in the queue, since a refusal would lose all the answers so far."""
        while True:
            try:
                async with self._service.call(record := self._record.for_another_prompt()):
                    return await self._answer_one(index, request, record)
            except CallError as error:
                if error.reason is not Reason.QUEUE_FULL or record.admitted is not None:
                    raise
                pause = error.metadata["retry_ms"] / 1000
            await asyncio.sleep(pause)

    async def _answer_one(self, index: int, request: Request, record: Record) -> None:
        counted = Usage(0, 0, 0, 0, estimated=False)
        async with self._service.generate(request, record) as chunks:
            async for chunk in chunks:
                counts = zip(self._total[:-1], counted, chunk.usage, strict=False)
                sums = [total - before + now for total, before, now in counts]
                counted, self._total = chunk.usage, Usage._make([*sums, chunk.usage.estimated])
                chunk.delta.choice += index * self._choices
                await self._deliver(chunk._replace(usage=self._total))
