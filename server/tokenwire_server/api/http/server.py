"""Put the HTTP port together: its application, who may call it, and TLS."""

import logging
import ssl
from asyncio.sslproto import SSLProtocol
from typing import Any, Self

from tokenwire_server.api import sockets
from tokenwire_server.api.http.access import Access
from tokenwire_server.api.http.app import App
from tokenwire_server.api.http.listener import Listener
from tokenwire_server.security.guards import Guards
from tokenwire_server.security.rotation import Rotating
from tokenwire_server.security.tls import Certificate
from tokenwire_server.service.service import Service
from tokenwire_server.settings import Settings
from tokenwire_server.telemetry.reporter import Telemetry

log = logging.getLogger(__name__)

# asyncio gives each TLS connection a buffer of this size before its handshake: 256 KiB by default.
SSLProtocol.max_size = 32 * 2**10


def start_http(
    settings: Settings, service: Service, telemetry: Telemetry, guards: Guards
) -> Listener:
    app = App(service, telemetry, Access(guards, settings.cors_origin), settings.stall_seconds)
    listener = Listener(app.asgi, settings, sockets.max_connections(settings).api)
    tls = _RotatingContext.of(guards.certificate) if guards.certificate else None
    log.info("HTTP on %s", ", ".join(listener.listen("--http-listen", settings.http_listen, tls)))
    return listener


class _RotatingContext(ssl.SSLContext):
    """Each handshake uses the certificate and the authorities that the files hold at the time."""

    _files: Rotating[Certificate]

    @classmethod
    def of(cls, files: Rotating[Certificate]) -> Self:
        context = cls(ssl.PROTOCOL_TLS_SERVER)
        context._files = files
        return context

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self._files.current().context.wrap_bio(*arguments, **options)
