"""The engine thread: it reads messages, runs steps and encodes images."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Literal, Protocol, TypeAlias

from tokenwire_backends.errors import EngineDead, JobFailed, first_line, job_failure
from tokenwire_backends.images import ImageFile, Vision
from tokenwire_backends.interface import EngineStats
from tokenwire_backends.runtime.loop import Outcome, StepLoop
from tokenwire_backends.runtime.sequence import EncodedImage, Sequence

Message: TypeAlias = (
    tuple[Literal["add", "remove"], Sequence]
    | tuple[Literal["encode"], Any, Future[EncodedImage]]
    | Literal["ping", "close"]
)

# An idle engine waits this share of a step's duration for each further request of a burst.
_BATCH_WAIT_SHARE = 0.1
# That is cut to this, but never below this share of a step that takes seconds.
_MAX_BATCH_WAIT_SECONDS, _LEAST_BATCH_WAIT_SHARE = 0.002, 0.01
_LONGEST_BURST = 16
# An encoder runs at least this long between two steps. On a GPU, that is most of an image.
_ENCODER_TURN_SECONDS = 0.02


class ImageEncoder(Vision, Protocol):
    def prepare(self, file: ImageFile) -> Any:
        """Decode and resize an image. Any thread may call this."""

    def encode(self, prepared: Any, pause: Callable[[], None]) -> EncodedImage:
        """Run the encoder on the engine thread, and call `pause` between its operations.

        A pause may run steps of the language model. Whatever it raises must end the encoding.
        """


class EngineThread:
    """Steps and encoders take turns on one thread, so each has every core while it runs.

    On a CPU an image takes seconds. The steps run inside its pauses, for half of the time.
    """

    def __init__(
        self,
        loop: StepLoop,
        encoder: ImageEncoder | None,
        messages: SimpleQueue[Message],
        deliver: Callable[[list[Outcome]], object],
        answer_ping: Callable[[EngineStats], object],
    ) -> None:
        self._loop, self._encoder, self._messages = loop, encoder, messages
        self._deliver, self._answer_ping = deliver, answer_ping
        self._images: deque[tuple[Any, Future[EncodedImage]]] = deque()
        self._step_seconds = 0.0

    def run(self) -> None:
        """Serve until the engine dies or is closed, and raise that."""
        while True:
            self._read_messages(wait=self._loop.idle and not self._images)
            if self._images:
                self._encode(*self._images.popleft())
            if not self._loop.idle:
                self._step()

    def _step(self) -> None:
        started = time.perf_counter()
        if outcomes := self._loop.step():
            self._deliver(outcomes)
        self._step_seconds = time.perf_counter() - started

    def _encode(self, prepared: Any, result: Future[EncodedImage]) -> None:
        """The future stays pending meanwhile, so that its job can cancel it."""
        assert self._encoder
        even_at = time.perf_counter()  # The encoder and the steps have had equal time by then.

        def pause() -> None:
            nonlocal even_at
            if result.cancelled():
                raise CancelledError
            if (owed := time.perf_counter() - even_at) > _ENCODER_TURN_SECONDS:
                overdrawn = self._run_steps(owed)
                even_at = time.perf_counter() + overdrawn

        with suppress(CancelledError, InvalidStateError):
            try:
                pause()
                result.set_result(self._encoder.encode(prepared, pause))
            except (EngineDead, CancelledError, InvalidStateError):
                raise
            except Exception as error:
                result.set_exception(error if isinstance(error, JobFailed) else job_failure(error))

    def _run_steps(self, seconds: float) -> float:
        """Run steps for `seconds`, or until none is left. Return by how much they overran."""
        try:
            self._read_messages(wait=False)
            while seconds > 0 and not self._loop.idle:
                self._step()
                seconds -= self._step_seconds
                self._read_messages(wait=False)
        except EngineDead:
            raise
        except Exception as error:  # This is the loop's fault, and not the image's.
            raise EngineDead(first_line(error)) from error
        return max(-seconds, 0)

    def _read_messages(self, *, wait: bool) -> None:
        for message in self._queued(wait=wait):
            match message:
                case "add", sequence:
                    self._loop.add(sequence)
                case "remove", sequence:
                    self._loop.remove(sequence)
                case "encode", prepared, result:
                    self._images.append((prepared, result))
                case "ping":
                    self._answer_ping(self._loop.stats())
                case "close":
                    raise EngineDead("the engine is closed")

    def _queued(self, *, wait: bool) -> Iterator[Message]:
        """Yield the queued messages. With `wait`, block for the first and collect its burst.

        A request that misses a step by a millisecond waits for that whole step, and then needs one
        more at the end. So an idle engine waits a little for each further message.
        """
        if wait:
            batch_wait = min(self._step_seconds * _BATCH_WAIT_SHARE, _MAX_BATCH_WAIT_SECONDS)
            batch_wait = max(batch_wait, self._step_seconds * _LEAST_BATCH_WAIT_SHARE)
            yield self._messages.get()
            with suppress(Empty):
                for _ in range(_LONGEST_BURST):
                    yield self._messages.get(timeout=batch_wait)
        while not self._messages.empty():
            yield self._messages.get()
