"""Run a generator of text off the event loop, and turn its yields into steps."""

import asyncio
import inspect
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from tokenwire_backends.capabilities import Capability
from tokenwire_backends.errors import JobFailed
from tokenwire_backends.interface import EngineStats, Job, ModelInfo, TextJob, TextStep, Tokenizer
from tokenwire_backends.python_generator.claims import Claims
from tokenwire_backends.python_generator.counting import Counter
from tokenwire_backends.python_generator.deltas import CumulativeDeltas, Deltas, read_yield

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class LoadedLoop:
    info: ModelInfo
    tokenizer: Tokenizer
    start: Callable[[TextJob], Any]  # `start` returns an iterable, either plain or async.
    cumulative: bool
    knows_prompt: bool = False  # If true, the loop's `prompt_tokens` beats the tokenizer's count.


class YieldLoopBackend:
    """A `TextBackend` that runs each call of a generator on a worker thread.

    A call holds its thread until its generator has closed, even after a cancellation, so the loop
    never has more callers than the operator allowed.
    """

    facts: ModelInfo
    tokenizer: Tokenizer

    def __init__(self, load_loop: Callable[[], LoadedLoop]) -> None:
        self._load_loop = load_loop
        # Async generators get an event loop of their own: one that blocks must not stall ours.
        self._generator_events = asyncio.new_event_loop()
        self._calls: set[_Call] = set()  # These calls have a worker or wait for one.

    async def load(self) -> None:
        self._loop = await asyncio.to_thread(self._load_loop)
        self.facts, self.tokenizer = self._loop.info, self._loop.tokenizer
        self._workers = ThreadPoolExecutor(self.facts.max_concurrent, "loop")
        threading.Thread(target=self._run_async_generators, name="loops", daemon=True).start()

    def _run_async_generators(self) -> None:
        """The server notices a thread's death only if the thread began in our own code."""
        self._generator_events.run_forever()

    async def generate(self, job: Job) -> AsyncGenerator[TextStep, None]:
        events = asyncio.get_running_loop()
        results: asyncio.Queue[TextStep | Exception] = asyncio.Queue()

        def send(result: TextStep | Exception) -> None:
            events.call_soon_threadsafe(results.put_nowait, result)

        call = _Call(self._loop, job, send, self._generator_events)
        self._calls.add(call)
        running = asyncio.wrap_future(self._workers.submit(call.run))
        running.add_done_callback(lambda _: self._calls.remove(call))
        try:
            while True:
                result = await results.get()
                if isinstance(result, Exception):
                    raise result
                yield result
                if result.last:
                    return
        finally:
            call.cancel()

    async def ping(self) -> EngineStats:
        """Return once a call has yielded or ended, or at once if there is none.

        There is no engine apart from the calls, so the backend is stuck only while all of them are.
        """
        before = {call: call.yields for call in self._calls}
        while self._calls and self._calls >= before.keys():
            await asyncio.sleep(_POLL_SECONDS)
            if any(call.yields > before.get(call, 0) for call in self._calls):
                break
        return EngineStats()

    async def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)
        self._generator_events.call_soon_threadsafe(self._generator_events.stop)


class _Call:
    def __init__(
        self,
        loop: LoadedLoop,
        job: Job,
        send: Callable[[TextStep | Exception], None],
        generator_events: asyncio.AbstractEventLoop,
    ) -> None:
        assert job.text
        self._loop, self._job, self._send, self._generator_events = (
            loop,
            job.text,
            send,
            generator_events,
        )
        options = job.text.options
        self._deltas = CumulativeDeltas(options.get("stop", ())) if loop.cumulative else Deltas()
        self._claims = Claims(cumulative=loop.cumulative)
        self._counts_text = Capability.TOKEN_COUNTS in loop.info.capabilities
        counting = loop.tokenizer if self._counts_text else None
        self._counter = Counter(counting, job.max_tokens, "max_tokens" in options)
        self.yields = 0
        self._over = False
        self._task: asyncio.Task[Any] | None = None

    def cancel(self) -> None:
        self._over = True
        if self._task:
            self._generator_events.call_soon_threadsafe(self._task.cancel)

    def run(self) -> None:
        """Run the generator to its close on one thread, as `torch.no_grad` and its like need."""
        try:
            if not self._over:
                items = self._loop.start(self._job)
                if isinstance(items, AsyncIterable):
                    asyncio.run_coroutine_threadsafe(
                        self._read_async(items), self._generator_events
                    ).result()
                else:
                    self._read(items)
            if not self._over:
                self._send(self._counter.step(self._deltas.finish(), None))
        except JobFailed as error:
            self._send(error)
        except BaseException as error:  # Even `SystemExit` fails only this call.
            failure = JobFailed(f"the loop raised {type(error).__name__}")
            failure.__cause__ = error
            self._send(failure)

    def _read(self, items: Any) -> None:
        try:
            for item in items:
                self._accept(item)
                if self._over:
                    return
        finally:
            if inspect.isgenerator(items):
                items.close()

    async def _read_async(self, items: Any) -> None:
        self._task = asyncio.current_task()
        try:
            if self._over:
                return
            async for item in items:
                self._accept(item)
                if self._over:
                    return
        except SystemExit as error:  # It would stop the event loop that all calls share.
            raise RuntimeError("the loop tried to exit") from error
        finally:
            self._task = None
            if inspect.isasyncgen(items):
                await items.aclose()

    def _accept(self, item: object) -> None:
        self.yields += 1
        yielded = read_yield(item)
        if self._counts_text and not self._loop.knows_prompt:
            yielded = replace(yielded, prompt_tokens=None)
        text = self._deltas.feed(yielded)
        step = self._counter.step(text, self._claims.checked(yielded, adds_text=bool(text)))
        if step.last and not self._counts_text:
            # The loop's own count covers the held text too.
            step = replace(step, text=step.text + self._deltas.finish())
        self._over = self._over or step.last
        if step.text or step.last:
            self._send(step)
