"""The life of the process: listen, load, serve, drain, stop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import grpc
from grpc_reflection.v1alpha import reflection

from tokenwire_backends import Backend, EngineStats
from tokenwire_server.edge.health import Health
from tokenwire_server.edge.listeners import listen, new_server
from tokenwire_server.edge.service import GenerationService
from tokenwire_server.errors import Reason
from tokenwire_server.extensions import Extensions
from tokenwire_server.generation import Generations
from tokenwire_server.model import ServedModel
from tokenwire_server.prompt.template import load_template
from tokenwire_server.request.defaults import operator_defaults
from tokenwire_server.security.tls import credentials_maker
from tokenwire_server.security.tokens import TokenCheck
from tokenwire_server.service_names import HEALTH_SERVICE, SERVICE_NAME
from tokenwire_server.settings import Settings, parse_pairs
from tokenwire_server.telemetry.reporter import Telemetry
from tokenwire_server.watchdog import watch_engine

log = logging.getLogger(__name__)

_SHUTTING_DOWN = (Reason.SHUTTING_DOWN, "the server is shutting down")
# How long each last step may take: sending open streams their status, and so on.
_STATUS_SECONDS = 1
_TELEMETRY_SECONDS = 2
_ENGINE_SECONDS = 5


class Server:
    def __init__(
        self,
        settings: Settings,
        backend_name: str,
        make_backend: Callable[[], Backend],
        on_pulse: Callable[[], None] = lambda: None,
        on_loaded: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_pulse` is called each time that the engine has shown itself alive."""
        self._settings = settings
        self._backend_name = backend_name
        self._make_backend = make_backend
        self._on_pulse, self._on_loaded = on_pulse, on_loaded
        # Read now, so that a mistake is reported before a long load rather than after it.
        self._template = load_template(settings.chat_template) if settings.chat_template else None
        self._defaults = operator_defaults(
            parse_pairs("--default", settings.default), settings.stop
        )

        self._telemetry = Telemetry(settings)
        self._service = GenerationService(self._telemetry, settings.stall_seconds)
        self._health = Health()
        self._model: ServedModel | None = None
        self._draining = asyncio.Event()
        self._halted = asyncio.Event()
        self._engine_died = False

    async def run(self) -> int:
        """Serve until `stop` has had its effect or the engine dies. Returns the exit status."""
        server, addresses = await self._listen()
        living = asyncio.create_task(self._live(addresses))
        halted = asyncio.create_task(self._halted.wait())
        try:
            await asyncio.wait([living, halted], return_when=asyncio.FIRST_COMPLETED)
            if living.done():
                living.result()
        finally:
            living.cancel()
            halted.cancel()
            self._health.close()
            dead = (Reason.ENGINE_DEAD, "the engine has died")
            self._service.abort(*dead if self._engine_died else _SHUTTING_DOWN)
            await server.stop(_STATUS_SECONDS)
            await _at_most(_TELEMETRY_SECONDS, asyncio.to_thread(self._telemetry.close))
        if self._model and not self._halted.is_set():
            await _at_most(_ENGINE_SECONDS, self._model.backend.close())
        return int(self._engine_died)

    def stop(self) -> None:
        """Drain. A second call, or one before there is anything to drain, stops at once."""
        if self._draining.is_set() or not self._model:
            self._halted.set()
        self._draining.set()

    async def _listen(self) -> tuple[grpc.aio.Server, str]:
        settings = self._settings
        checks = []
        if settings.token_file is not None:
            checks.append(TokenCheck(settings.token_file, self._telemetry.unauthenticated))
        server = new_server(settings, checks)
        server.add_generic_rpc_handlers([self._service.handler(), self._health.handler()])
        services = (SERVICE_NAME, HEALTH_SERVICE, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, server)
        addresses = ", ".join(listen(server, settings, credentials_maker(settings)))
        await server.start()
        log.info("listening on %s; loading %s", addresses, settings.model)
        return server, addresses

    async def _live(self, addresses: str) -> None:
        self._model = model = await self._load()
        self._on_loaded()
        self._telemetry.loaded(model)
        self._service.open(Generations(model, self._telemetry, self._on_engine_death))
        self._health.set_ready(True)
        log.info("serving %s on %s", model.name, addresses)
        watching = asyncio.create_task(self._watch(model.backend))
        try:
            await self._draining.wait()
            await self._drain()
        finally:
            watching.cancel()

    async def _load(self) -> ServedModel:
        settings = self._settings
        extensions = await asyncio.to_thread(Extensions, settings.extension)
        backend = await asyncio.to_thread(self._make_backend)
        await backend.load()
        parts = (backend, self._backend_name, settings, self._template, self._defaults, extensions)
        return await asyncio.to_thread(ServedModel, *parts)

    async def _drain(self) -> None:
        """The port stays open, so that probes and callers are told why they are turned away."""
        delay, seconds = self._settings.drain_delay, self._settings.drain_seconds
        log.info("draining for up to %g seconds; a second signal stops at once", delay + seconds)
        self._health.set_ready(False)
        if delay:
            await asyncio.sleep(delay)
        self._service.close(*_SHUTTING_DOWN)
        await _at_most(seconds, self._service.idle())

    async def _watch(self, backend: Backend) -> None:
        def on_pulse(stats: EngineStats) -> None:
            self._telemetry.totals.engine = stats
            self._on_pulse()

        try:
            await watch_engine(backend, self._settings.watchdog_seconds, on_pulse)
        except Exception as error:
            self._on_engine_death(error)

    def _on_engine_death(self, error: Exception) -> None:
        if not self._engine_died:
            log.critical("the engine has died: %s", error, exc_info=error.__cause__)
        self._engine_died = True
        self._health.set_dead()
        self._halted.set()


async def _at_most(seconds: float, work: Awaitable[None]) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(work, seconds)
