"""Who may call: the holders of a token, and the web pages of the origins that are named."""

import re
from collections.abc import Mapping

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tokenwire_server.core.errors import CallError, Reason, StartupError
from tokenwire_server.security.tokens import BearerTokens

_ANY = "*"
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*://[^/?#*\s]+)/?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class Access:
    def __init__(self, tokens: BearerTokens | None, origins: tuple[str, ...]) -> None:
        self._tokens, self._origins = tokens, frozenset(map(_as_browsers_send_it, origins))

    def refusal(self, headers: Mapping[str, str]) -> CallError | None:
        # CORS hides only the answer. A form on any page could still have the work done.
        if "origin" in headers and self._origins.isdisjoint((headers["origin"], _ANY)):
            message = f"pages of {headers['origin']} may not call this server; see --cors-origin"
            return CallError(Reason.BAD_ORIGIN, message)
        offered = (headers.get("authorization", ""), headers.get("x-api-key", ""))
        if self._tokens and not self._tokens.admit(*offered):
            hint = "send one of this server's tokens as `Authorization: Bearer` or as `x-api-key`"
            return CallError(Reason.BAD_TOKEN, hint)
        return None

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


def _as_browsers_send_it(origin: str) -> str:
    if origin == _ANY:
        return origin
    if not (match := _ORIGIN.fullmatch(origin.lower())):
        raise StartupError(f"--cors-origin {origin}: expected * or SCHEME://HOST[:PORT]")
    return _DEFAULT_PORT.sub(r"\1\2", match[1])
