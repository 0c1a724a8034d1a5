"""The life of the process: listen, load, serve, stop."""

import asyncio
import logging
from collections.abc import Callable

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenwire_backends import Backend, EngineDead
from tokenwire_server.edge.listeners import listen, new_server
from tokenwire_server.edge.service import SERVICE_NAME, GenerationService
from tokenwire_server.errors import Reason
from tokenwire_server.extensions import Extensions
from tokenwire_server.generation import Generations
from tokenwire_server.model import ServedModel
from tokenwire_server.prompt.template import load_template
from tokenwire_server.request.defaults import operator_defaults
from tokenwire_server.settings import Settings, parse_pairs

log = logging.getLogger(__name__)

# Long enough for open streams to be sent their status.
_FLUSH_SECONDS = 1


class Server:
    def __init__(
        self, settings: Settings, backend_name: str, make_backend: Callable[[], Backend]
    ) -> None:
        self._settings = settings
        self._backend_name = backend_name
        self._make_backend = make_backend
        # Read now, so that a mistake is reported before a long load rather than after it.
        self._template = load_template(settings.chat_template) if settings.chat_template else None
        self._defaults = operator_defaults(
            parse_pairs("--default", settings.default), settings.stop
        )

        self._generations = Generations(self._on_engine_death)
        self._service = GenerationService(self._generations)
        self._health = health.aio.HealthServicer()
        self._stopping = asyncio.Event()
        self._engine_died = False

    async def run(self) -> int:
        """Serve until `stop` is called or the engine dies. Returns the exit status."""
        server = new_server()
        server.add_generic_rpc_handlers([self._service.handler()])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        services = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, server)
        addresses = ", ".join(listen(server, self._settings.listen))
        await self._set_health(serving=False)
        await server.start()
        log.info("listening on %s; loading %s", addresses, self._settings.model)

        loading = asyncio.create_task(self._load())
        stopping = asyncio.create_task(self._stopping.wait())
        model = None
        try:
            await asyncio.wait([loading, stopping], return_when=asyncio.FIRST_COMPLETED)
            if loading.done():
                model = loading.result()
                self._generations.open(model.facts.max_concurrent)
                self._service.open(model)
                await self._set_health(serving=True)
                log.info("serving %s on %s", model.name, addresses)
                watching = asyncio.create_task(self._watch(model.backend))
                await stopping
                watching.cancel()
        finally:
            loading.cancel()
            stopping.cancel()
            await self._refuse_everything()
            await server.stop(_FLUSH_SECONDS)
        if model and not self._engine_died:
            await model.backend.close()
        return int(self._engine_died)

    def stop(self) -> None:
        self._stopping.set()

    async def _load(self) -> ServedModel:
        settings = self._settings
        extensions = await asyncio.to_thread(Extensions, settings.extension)
        backend = await asyncio.to_thread(self._make_backend)
        await backend.load()
        parts = (backend, self._backend_name, settings, self._template, self._defaults, extensions)
        return await asyncio.to_thread(ServedModel, *parts)

    async def _watch(self, backend: Backend) -> None:
        try:
            await backend.watch()
        except EngineDead as error:
            self._on_engine_death(error)

    def _on_engine_death(self, error: EngineDead) -> None:
        if not self._engine_died:
            log.critical("the engine has died", exc_info=error)
        self._engine_died = True
        self._stopping.set()

    async def _refuse_everything(self) -> None:
        if self._engine_died:
            refusal = Reason.ENGINE_DEAD, "the engine has died"
        else:
            refusal = Reason.SHUTTING_DOWN, "the server is shutting down"
        self._service.close(*refusal)
        self._generations.fail_all(*refusal)
        await self._set_health(serving=False)

    async def _set_health(self, *, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", SERVICE_NAME):
            await self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)
