"""A `Backend` for any `StepLoop`: the loop on its own thread, bridged to the event loop."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Hashable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from tokenwire_backends.errors import EngineDead, Unsupported, first_line
from tokenwire_backends.interface import EngineStats, Job, ModelInfo, Step, Tokenizer
from tokenwire_backends.runtime.delivery import Delivery, OutputQueue
from tokenwire_backends.runtime.engine_thread import EngineThread, ImageEncoder, Message
from tokenwire_backends.runtime.image_cache import ImageCache
from tokenwire_backends.runtime.long_rope import generate_with_long_rope
from tokenwire_backends.runtime.loop import StepLoop
from tokenwire_backends.runtime.sequence import EncodedImage, Sequence


@dataclass(frozen=True)
class ImageSupport:
    encoder: ImageEncoder
    # Tokens that attend to each other need one step, which holds this many.
    longest_bidirectional: int
    cached: bool


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    tokenizer: Tokenizer
    loop: StepLoop
    images: ImageSupport | None = None
    short_window: int | None = None  # This is LongRoPE's, if the context is longer.


class BatchedBackend:
    """A backend whose step loop runs on the engine thread.

    The two threads share only `_input_queue`; results come back through the event loop.
    """

    facts: ModelInfo
    tokenizer: Tokenizer

    def __init__(self, load_model: Callable[[], LoadedModel]) -> None:
        self.load_model = load_model
        # Messages stay in order, so a cancelled job frees its slot before a later one asks for it.
        self._input_queue: SimpleQueue[Message] = SimpleQueue()
        self._delivery = Delivery()
        self._ping_replies: asyncio.Queue[EngineStats | None] = asyncio.Queue()
        self._images: ImageCache[EncodedImage] | None = None
        self._short_window: int | None = None
        self._encodings: set[Future[EncodedImage]] = set()
        self._fatal_error: BaseException | None = None
        self._stopped = asyncio.Event()

    async def load(self) -> None:
        loaded: Future[LoadedModel] = Future()
        loaded.set_running_or_notify_cancel()
        arguments = (asyncio.get_running_loop(), loaded)
        threading.Thread(target=self._work, args=arguments, name="engine", daemon=True).start()
        model = await asyncio.wrap_future(loaded)
        self.facts, self.tokenizer = model.info, model.tokenizer
        self._short_window = model.short_window
        if images := model.images:
            self.facts = replace(model.info, vision=images.encoder)
            encode = partial(self._encode, images.longest_bidirectional)
            self._images = ImageCache(images.encoder.prepare, encode, enabled=images.cached)

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        if self._short_window:
            return generate_with_long_rope(self._generate, job, self._short_window)
        return self._generate(job)

    async def _generate(self, job: Job) -> AsyncGenerator[Step, None]:
        images = await self._images.entries(job) if self._images else ()
        self._check_alive()
        sequence = Sequence.of(job, images)
        queue = self._delivery.queues[sequence] = OutputQueue()
        self._input_queue.put(("add", sequence))
        try:
            remaining = job.max_tokens - len(job.resumed_ids)
            while remaining > 0:
                step = await queue.take()
                yield step
                remaining -= len(step.token_ids)
                if not job.ending_ids.isdisjoint(step.token_ids):
                    return
        finally:
            del self._delivery.queues[sequence]
            self._input_queue.put(("remove", sequence))

    async def ping(self) -> EngineStats:
        """Return the stats that the engine thread sends between two steps."""
        self._check_alive()
        self._input_queue.put("ping")
        stats = await self._ping_replies.get()
        self._check_alive()
        assert stats
        return replace(stats, encoded_images=self._images.misses) if self._images else stats

    async def close(self) -> None:
        self._input_queue.put("close")
        await self._stopped.wait()

    async def _encode(self, longest_bidirectional: int, prepared: Any, _: Hashable) -> EncodedImage:
        self._check_alive()
        self._input_queue.put(("encode", prepared, result := Future[EncodedImage]()))
        self._encodings.add(result)
        try:
            encoded = await asyncio.wrap_future(result)
        finally:
            self._encodings.remove(result)
        if (tokens := max(map(len, encoded.bidirectional), default=0)) > longest_bidirectional:
            why = f"takes an image of at most {longest_bidirectional} tokens, not {tokens}"
            raise Unsupported("chat.messages", f"{why}; scale it down")
        return encoded

    def _check_alive(self) -> None:
        if self._fatal_error:
            raise EngineDead(first_line(self._fatal_error)) from self._fatal_error

    def _mark_dead(self, cause: BaseException) -> None:
        self._fatal_error = self._fatal_error or cause
        self._ping_replies.put_nowait(None)
        for encoding in self._encodings:
            if not encoding.done():
                encoding.set_exception(EngineDead(first_line(cause)))
        for sequence in self._delivery.queues:
            error = EngineDead(first_line(cause))
            error.__cause__ = cause
            self._delivery.deliver([(sequence, error)])

    # What follows runs on the engine thread.

    def _work(self, events: asyncio.AbstractEventLoop, loaded: Future[LoadedModel]) -> None:
        try:
            # Loading here too keeps the engine to one OpenMP team; each thread would get its own.
            model = self.load_model()
            with closing(model.loop) as loop:
                loaded.set_result(model)
                send: Callable[..., object] = events.call_soon_threadsafe
                deliver = partial(send, self._delivery.deliver)
                answer_ping = partial(send, self._ping_replies.put_nowait)
                encoder = model.images.encoder if model.images else None
                EngineThread(loop, encoder, self._input_queue, deliver, answer_ping).run()
        except BaseException as error:
            if not loaded.done():
                loaded.set_exception(error)
            events.call_soon_threadsafe(self._mark_dead, error)
        finally:
            events.call_soon_threadsafe(self._stopped.set)
