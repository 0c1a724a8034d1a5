"""Who may call: the server's tenants, and the web pages of the origins that are named."""

import re
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tokenwire_server.api.http.exchange import Exchange
from tokenwire_server.core.errors import CallError, Reason, StartupError
from tokenwire_server.core.tenants import Tenant
from tokenwire_server.security.guards import Guards

_ANY = "*"
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*://[^/?#*\s]+)/?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class Access:
    def __init__(self, guards: Guards, origins: tuple[str, ...]) -> None:
        self._guards, self._origins = guards, frozenset(map(_as_browsers_send_it, origins))

    def tenant_of(self, exchange: Exchange) -> Tenant:
        """Raise `CallError` if the caller may not call."""
        origin = exchange.headers.get("origin")
        # CORS hides only the answer. A form on any page could still have the work done.
        if origin is not None and self._origins.isdisjoint((origin, _ANY)):
            message = f"pages of {origin} may not call this server; see --cors-origin"
            raise CallError(Reason.BAD_ORIGIN, message)
        # `exchange.headers` has only the last of a repeated header.
        headers = ((k.decode(), v.decode("latin-1")) for k, v in exchange.scope["headers"])
        return self._guards.identify(headers, _client_chain(exchange.scope["state"]["tls"]))

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        if not self._origins:
            return app
        return CORSMiddleware(
            app,
            allow_origins=self._origins,
            allow_methods=("GET", "POST"),
            allow_headers=(_ANY,),
            allow_private_network=True,
            expose_headers=(_ANY,),
        )


def _client_chain(tls: Any) -> list[bytes]:
    """`ssl.SSLObject` has a public method for this only from Python 3.13."""
    chain = tls and tls._sslobj.get_unverified_chain()
    return [certificate.public_bytes().encode() for certificate in chain or ()]


def _as_browsers_send_it(origin: str) -> str:
    if origin == _ANY:
        return origin
    if not (match := _ORIGIN.fullmatch(origin.lower())):
        raise StartupError(f"--cors-origin {origin}: expected * or SCHEME://HOST[:PORT]")
    return _DEFAULT_PORT.sub(r"\1\2", match[1])
