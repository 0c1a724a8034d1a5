"""Answer a list of prompts as if they were the choices of one request."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeAlias

from tokenwire_server.core.types import Chunk, Request, Usage
from tokenwire_server.service.service import Service
from tokenwire_server.telemetry.record import Record

Deliver: TypeAlias = Callable[[Chunk], Awaitable[None]]


async def answer(
    service: Service, requests: list[Request], record: Record, deliver: Deliver
) -> None:
    """Deliver each chunk. The list is emptied, since a request can be far larger than its job."""
    if len(requests) == 1:
        async with service.generate(requests.pop(), record) as chunks:
            async for chunk in chunks:
                await deliver(chunk)
        return
    choices, total = requests[0].n or 1, Usage(0, 0, 0, 0, estimated=False)

    async def read(index: int, chunks: AsyncIterator[Chunk]) -> None:
        nonlocal total
        counted = Usage(0, 0, 0, 0, estimated=False)
        async for chunk in chunks:
            counts = zip(total[:-1], counted, chunk.usage, strict=False)
            sums = [so_far - before + now for so_far, before, now in counts]
            counted, total = chunk.usage, Usage._make([*sums, chunk.usage.estimated])
            chunk.delta.choice += index * choices
            await deliver(chunk._replace(usage=total))

    await service.generate_each(requests, record, read)
