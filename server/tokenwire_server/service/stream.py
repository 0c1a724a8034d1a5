"""Turn a generation's deltas into chunks, and watch for silence on both sides."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

from tokenwire_backends import Capability
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.types import Chunk, Delta, Progress, Start, Timing, Usage
from tokenwire_server.preprocess.pipeline import Plan
from tokenwire_server.service.generation import Generation
from tokenwire_server.telemetry.record import Record

HEARTBEAT_SECONDS = 5.0


class ChunkStream:
    """One timer serves the whole call by looking at a timestamp, so a chunk costs no timer."""

    def __init__(self, generation: Generation[Any, Any], plan: Plan, record: Record) -> None:
        self._generation, self._record, model = generation, record, generation.engine.model
        self._unfinished = len(plan.choices)
        self._completion_tokens = len(plan.job.resumed_ids)
        self._reasoning_tokens = 0
        self._estimated = Capability.TOKEN_COUNTS not in model.capabilities
        self._start: Start | None = Start(
            request_id=record.request_id,
            model=model.name,
            fingerprint=model.fingerprint,
            seed=record.seed,
            truncated_tokens=plan.truncated_tokens,
            resume_token=plan.resume_token,
        )
        self._loop = asyncio.get_running_loop()
        # The reader either waits for a chunk or is away with the last one, and has since then.
        self._reader_waits, self._since = True, self._loop.time()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if not self._unfinished:
            raise StopAsyncIteration
        generation, record, progress, timing = self._generation, self._record, None, None
        self._reader_waits, self._since = True, self._loop.time()
        delta = await generation.buffer.take()
        self._reader_waits, self._since = False, self._loop.time()
        if delta is None:
            delta = Delta([], "")
            progress = Progress(generation.queue_position, generation.prefilled_tokens)
        self._completion_tokens += delta.token_count
        self._reasoning_tokens += delta.reasoning_tokens
        self._unfinished -= delta.ending is not None
        if not self._unfinished:
            timing = Timing(record.queue or 0, record.first_token or 0, record.last_token or 0)
        counts = (record.prompt_tokens, self._completion_tokens, record.cached_tokens)
        usage = Usage(*counts, self._reasoning_tokens, self._estimated)
        start, self._start = self._start, None
        return Chunk(delta, usage, start, progress, timing)

    @asynccontextmanager
    async def watched(self, stall_seconds: float) -> AsyncIterator[None]:
        """Give a waiting reader heartbeats, and fail the call if it stays away for too long."""
        period = min(HEARTBEAT_SECONDS, stall_seconds)
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            now = self._loop.time()
            due = self._since + (HEARTBEAT_SECONDS if self._reader_waits else stall_seconds)
            if now < due:
                timer = self._loop.call_at(min(due, now + period), check)
            elif self._reader_waits:
                self._generation.buffer.wake()
                timer = self._loop.call_at(now + period, check)
            else:
                stall.reschedule(now)

        timer = self._loop.call_at(self._since + period, check)
        try:
            async with asyncio.timeout(None) as stall:
                yield
        except TimeoutError:
            message = f"the stream was not read for {stall_seconds:g} seconds"
            raise CallError(Reason.READER_STALLED, message) from None
        finally:
            timer.cancel()
