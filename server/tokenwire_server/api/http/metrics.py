"""The port for scrapes and probes, which needs no token."""

import logging

from prometheus_client import make_asgi_app
from starlette.types import Receive, Scope, Send

from tokenwire_server.api import sockets
from tokenwire_server.api.http.listener import Listener
from tokenwire_server.service.service import Service
from tokenwire_server.settings import Settings
from tokenwire_server.telemetry.reporter import Telemetry

log = logging.getLogger(__name__)


def start_metrics(
    address: str, settings: Settings, service: Service, telemetry: Telemetry
) -> Listener:
    scrape = make_asgi_app(telemetry.metrics.registry)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].rstrip("/") == "/health":
            await _send_status(send, 200 if service.ready else 503)
            return
        try:
            await scrape(scope, receive, send)
        except ValueError:  # The library cannot read the request's headers.
            await _send_status(send, 400)

    listener = Listener(app, settings, sockets.max_connections(settings).metrics)
    log.info("metrics on %s/metrics", *listener.listen("--metrics-listen", [address]))
    return listener


async def _send_status(send: Send, status: int) -> None:
    headers = [(b"content-length", b"0")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body"})
