"""Put the gRPC server together: its options, its services and TLS."""

import logging
from functools import partial
from typing import Any

import grpc

from tokenwire_server.api import sockets
from tokenwire_server.api.grpc import arrivals
from tokenwire_server.api.grpc.authentication import Authenticated, Authenticator
from tokenwire_server.api.grpc.handlers import SERVICE_NAMES, Handlers
from tokenwire_server.api.grpc.health import HEALTH_SERVICE, Health
from tokenwire_server.api.grpc.listeners import listen
from tokenwire_server.api.grpc.reflection import reflection_handlers
from tokenwire_server.core import limits
from tokenwire_server.security.guards import Guards
from tokenwire_server.security.rotation import Rotating
from tokenwire_server.security.tls import Certificate
from tokenwire_server.service.service import Service
from tokenwire_server.settings import Settings
from tokenwire_server.telemetry.reporter import Telemetry

log = logging.getLogger(__name__)

# This is three times the slots and the queue that vLLM has by default on the largest GPU.
_BURST_CALLS = 16_384
# gRPC refuses new connections at its limit, and cannot evict one, so those unused must end soon.
_HANDSHAKE_MS, _IDLE_MS = 5000, 60_000
# Clients print a line when gRPC closes their idle connection, so only a low limit is worth that.
_FEW_CONNECTIONS = 4096


async def start_server(
    settings: Settings, service: Service, telemetry: Telemetry, guards: Guards
) -> tuple[grpc.aio.Server, list[str]]:
    """Return the running server and its addresses."""
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_a_fault)
    server = grpc.aio.server(options=list(_options(settings).items()))
    authenticator = Authenticator(guards, telemetry)
    calls = Handlers(service, telemetry, authenticator, settings.stall_seconds)
    handlers = [*calls.handlers(), Health(service).handler()]
    for reflection in reflection_handlers(*SERVICE_NAMES, HEALTH_SERVICE):
        handlers.append(Authenticated(reflection, authenticator))
    server.add_generic_rpc_handlers(handlers)
    files = guards.certificate
    addresses = listen(server, settings, partial(_credentials, files) if files else None)
    await server.start()
    return server, addresses


def _is_a_fault(record: logging.LogRecord) -> bool:
    """Drop gRPC's error for a last write that fails because its call has just ended.

    gRPC means to ignore that itself, but often sees the failure before it sees the deadline or the
    cancellation. It makes the write after the handler has returned, so no handler can catch it.
    """
    error = record.exc_info[1] if record.exc_info else None
    is_grpcs = isinstance(error, grpc.aio.InternalError)
    return not (is_grpcs and str(error).startswith('Failed "execute_batch"'))


def _options(settings: Settings) -> dict[str, int]:
    timeout_ms = round(settings.stall_seconds * 1000)
    connections = sockets.max_connections(settings).api
    options = {
        # By default a second server would share the port in silence, and get half the calls.
        "grpc.so_reuseport": 0,
        "grpc.max_receive_message_length": limits.REQUEST_BYTES,
        # By default gRPC widens each call's window to 4 MiB, and buffers that much unasked.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": arrivals.WINDOW_BYTES,
        "grpc.max_allowed_incoming_connections": connections,
        "grpc.server_handshake_timeout_ms": _HANDSHAKE_MS,
        # By default gRPC cancels calls at random once 1,000 wait for the event loop to take them.
        "grpc.server.max_pending_requests": _BURST_CALLS,
        "grpc.server.max_pending_requests_hard_limit": _BURST_CALLS,
        # By default a client that pings more often than every 5 minutes is sent away.
        "grpc.http2.min_ping_interval_without_data_ms": 500,
        "grpc.keepalive_permit_without_calls": 1,
        # A caller that has vanished gets as long as one that has stalled.
        "grpc.keepalive_time_ms": 60_000,
        "grpc.keepalive_timeout_ms": timeout_ms,
        "grpc.http2.ping_timeout_ms": timeout_ms,
    }
    if connections < _FEW_CONNECTIONS:
        log.info("each port takes %d connections; for more, raise `ulimit -Hn`", connections)
        options["grpc.max_connection_idle_ms"] = _IDLE_MS
    if settings.connection_seconds:
        # A client resolves a name again only when a connection ends. Open calls go on to their end.
        options["grpc.max_connection_age_ms"] = round(settings.connection_seconds * 1000)
    return options


def _credentials(files: Rotating[Certificate]) -> grpc.ServerCredentials:
    """Each port needs credentials of its own, since gRPC reads their first value only once."""
    in_use = files.current()

    def configuration() -> grpc.ServerCertificateConfiguration:
        pairs = [(in_use.key, in_use.chain)]
        return grpc.ssl_server_certificate_configuration(pairs, in_use.authorities)

    def before_handshake() -> Any:
        nonlocal in_use
        previous, in_use = in_use, files.current()
        return None if in_use is previous else configuration()

    mutual = in_use.authorities is not None
    return grpc.dynamic_ssl_server_credentials(configuration(), before_handshake, mutual)
