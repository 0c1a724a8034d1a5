"""What stands between a port and the model. Every API has the same."""

from collections.abc import Iterable, Sequence

from tokenwire_server.core.addresses import is_loopback
from tokenwire_server.core.errors import StartupError
from tokenwire_server.core.tenants import Tenant
from tokenwire_server.security.callers import Callers
from tokenwire_server.security.tls import certificate_files
from tokenwire_server.settings import Settings


class Guards:
    def __init__(self, settings: Settings) -> None:
        _check_closed(settings)
        self._clients = None
        if settings.tls_client_ca is not None:
            # Few servers need it, and its library takes megabytes.
            from tokenwire_server.security.certificates import ClientCertificates

            self._clients = ClientCertificates(settings.tls_client_ca)
        self.certificate = certificate_files(settings, self._note_trusted)
        self._callers = Callers(settings)

    def identify(self, headers: Iterable[tuple[str, str]], chain: Sequence[bytes]) -> Tenant:
        """Return the caller's tenant, or raise `CallError`.

        `chain` is the PEM certificates that the client showed in the handshake, the leaf first.
        """
        names = self._clients.names(chain) if self._clients and chain else ()
        return self._callers.identify(headers, names)

    def _note_trusted(self, authorities: bytes) -> None:
        if self._clients:
            self._clients.note_trusted(authorities)


def _check_closed(settings: Settings) -> None:
    """Beyond loopback, the server must know who calls, or be told that it need not."""
    ways = {
        "--token-file": settings.token_file,
        "--tenants": settings.tenants,
        "--tls-client-ca": settings.tls_client_ca,
        "--tenant-header": settings.tenant_header,
    }
    chosen = [flag for flag, value in ways.items() if value is not None]
    if chosen and settings.allow_anonymous:
        raise StartupError(f"--allow-anonymous contradicts {chosen[0]}; drop one of them")
    if chosen or settings.allow_anonymous:
        return
    for flag, addresses in (("--listen", settings.listen), ("--http-listen", settings.http_listen)):
        for address in addresses:
            if not _is_local(flag, address):
                raise StartupError(
                    f"{flag} {address} would serve anyone who can reach it; tell callers apart "
                    "with --token-file, --tenants, --tls-client-ca or, behind a mesh, "
                    "--tenant-header, or pass --allow-anonymous if they all trust each other"
                )


def _is_local(flag: str, address: str) -> bool:
    try:
        return address.startswith("unix:") or is_loopback(flag, address)
    except OSError as error:
        message = f"cannot listen on {address}: {error.strerror}; change {flag}"
        raise StartupError(message) from error
