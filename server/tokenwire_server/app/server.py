"""The life of the process: listen, load, serve, drain, stop."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from tokenwire_backends.interface import Engine
from tokenwire_server.api.grpc.server import start_server
from tokenwire_server.app import watchdog
from tokenwire_server.app.last_resort import LastResort
from tokenwire_server.app.loading import ModelSetup
from tokenwire_server.core.errors import StartupError
from tokenwire_server.preprocess.extensions import Hooks
from tokenwire_server.security.guards import Guards
from tokenwire_server.service.service import Service
from tokenwire_server.settings import Settings
from tokenwire_server.telemetry.reporter import Telemetry

if TYPE_CHECKING:
    from tokenwire_server.api.http.listener import Listener

log = logging.getLogger(__name__)

# Each last step, such as sending open streams their status, may take this long.
_STATUS_SECONDS = 1
_TELEMETRY_SECONDS = 2
_ENGINE_SECONDS = 5


class Server:
    def __init__(
        self,
        settings: Settings,
        make_backend: Callable[[], tuple[str, Engine]],
        owns_process: bool = False,
    ) -> None:
        """`make_backend` also gives the backend's name.

        Only a server that owns its process tunes the interpreter, and may end it by force.
        """
        if settings.cors_origin and not settings.http_listen:
            raise StartupError("--cors-origin needs --http-listen")
        self._settings, self._make_backend = settings, make_backend
        self._owns_process = owns_process
        self._setup = ModelSetup(settings)
        self.telemetry = Telemetry(settings)
        self.service = Service(self.telemetry, settings.stall_seconds)
        self._backend: Engine | None = None  # It is set once it has loaded.
        self._draining, self._halted = asyncio.Event(), asyncio.Event()

    async def run(self) -> int:
        """Serve until `stop` has had its effect or the engine dies, and return the exit status."""
        if self._owns_process:
            watchdog.watch_threads(self.service.engine_died)
        guards = Guards(self._settings)
        server, addresses = await start_server(self._settings, self.service, self.telemetry, guards)
        stops: list[Callable[[float], Awaitable[None]]] = [server.stop]
        tasks: list[asyncio.Task[object]] = []
        try:
            for listener in self._start_listeners(guards):
                stops.append(listener.stop)
                tasks.append(asyncio.create_task(listener.failure()))
            log.info("listening on %s; loading %s", ", ".join(addresses), self._settings.model)
            ends = (self._serve(", ".join(addresses)), self._halted.wait(), self._engine_death())
            tasks += map(asyncio.create_task, ends)
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            self.service.close()
            await asyncio.gather(*(stop(_STATUS_SECONDS) for stop in stops))
            await _at_most(_TELEMETRY_SECONDS, asyncio.to_thread(self.telemetry.close))
        if self._backend and self.service.alive and not self._halted.is_set():
            await _at_most(_ENGINE_SECONDS, self._backend.close())
        return int(not self.service.alive)

    def stop(self) -> None:
        """Drain. A second call, or one before there is anything to drain, stops at once."""
        if self._draining.is_set() or not self._backend:
            self._halted.set()
        self._draining.set()

    def _start_listeners(self, guards: Guards) -> Iterator["Listener"]:
        """Most servers speak no HTTP, so its libraries are imported only for a port that does."""
        parts = (self._settings, self.service, self.telemetry)
        if self._settings.metrics_listen:
            from tokenwire_server.api.http.metrics import start_metrics

            yield start_metrics(self._settings.metrics_listen, *parts)
        if self._settings.http_listen:
            from tokenwire_server.api.http.server import start_http

            yield start_http(*parts, guards)

    def _collect_garbage_every(self, objects: int) -> None:
        if self._owns_process:
            gc.set_threshold(objects)

    async def _serve(self, addresses: str) -> None:
        # An engine's imports make a million objects and free next to none.
        self._collect_garbage_every(1_000_000)
        hooks = await asyncio.to_thread(Hooks.load, self._settings.extension)
        self._setup.backend_name, backend = await asyncio.to_thread(self._make_backend)
        # A few steps of a large batch make this many objects, and free them with no collection.
        self._collect_garbage_every(20_000)
        await backend.load()
        preprocessor = await asyncio.to_thread(self._setup.preprocessor, backend, hooks)
        self._backend = backend
        if self._owns_process:
            # Each full collection would walk all that the engine imported, and stall every stream.
            gc.freeze()
        self.service.open(backend, preprocessor)
        log.info("serving %s on %s", preprocessor.model.name, addresses)
        watching = asyncio.create_task(self._watch(backend))
        try:
            await self._draining.wait()
            # The port stays open, so that probes and callers are told why they are turned away.
            delay, seconds = self._settings.drain_delay, self._settings.drain_seconds
            most = delay + seconds
            log.info("draining for up to %g seconds; a second signal stops at once", most)
            await self.service.drain(delay, seconds)
        finally:
            watching.cancel()

    async def _watch(self, backend: Engine) -> None:
        timeout = self._settings.watchdog_seconds
        try:
            seconds = timeout + watchdog.LAST_RESORT_MARGIN_SECONDS
            last_resort = LastResort(seconds) if self._owns_process else None
            async for stats in watchdog.heartbeats(backend, timeout):
                self.telemetry.totals.engine = stats
                if last_resort:
                    last_resort.postpone()
        except Exception as error:
            self.service.engine_died(error)

    async def _engine_death(self) -> None:
        while self.service.alive:
            await self.service.changed()


async def _at_most(seconds: float, work: Awaitable[None]) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(work, seconds)
