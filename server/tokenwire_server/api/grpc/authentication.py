"""Find a call's tenant from its metadata and its connection, before its request is read."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import grpc

from tokenwire_server.api.grpc import statuses
from tokenwire_server.core.errors import CallError
from tokenwire_server.core.tenants import Tenant
from tokenwire_server.security.guards import Guards
from tokenwire_server.telemetry.reporter import Telemetry


class Authenticator:
    """The first step of every RPC but health. An interceptor could not see the certificate."""

    def __init__(self, guards: Guards, telemetry: Telemetry) -> None:
        self._guards, self._telemetry = guards, telemetry

    async def tenant_of(self, context: statuses.Context) -> Tenant:
        """End the call if it has no tenant."""
        headers: Any = context.invocation_metadata() or ()
        peer = context.auth_context() if self._guards.certificate else {}
        chain = [*peer.get("x509_pem_cert", ()), *peer.get("x509_pem_cert_chain", ())]
        try:
            return self._guards.identify(headers, chain)
        except CallError as error:
            self._telemetry.turned_away(error.reason)
            await statuses.abort(context, error)


@dataclass
class Authenticated(grpc.GenericRpcHandler):
    """A library's bidirectional RPCs, for tenants only."""

    inner: grpc.GenericRpcHandler
    authenticator: Authenticator

    def service(self, details: grpc.HandlerCallDetails) -> Any:
        handler: Any = self.inner.service(details)

        async def guarded(requests: Any, context: statuses.Context) -> AsyncIterator[Any]:
            await self.authenticator.tenant_of(context)
            async for response in handler.stream_stream(requests, context):
                yield response

        return handler and handler._replace(stream_stream=guarded)
