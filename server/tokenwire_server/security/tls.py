"""A TLS certificate that follows its files, so that it rotates with no restart."""

import ssl
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from tokenwire_server.core.errors import StartupError
from tokenwire_server.security.rotation import Rotating
from tokenwire_server.settings import Settings


class Certificate(NamedTuple):
    chain: bytes
    key: bytes
    authorities: bytes | None  # If there are any, one must have signed each client's certificate.
    context: ssl.SSLContext  # This holds the same, for Python's own TLS.


def certificate_files(
    settings: Settings, on_trust: Callable[[bytes], None]
) -> Rotating[Certificate] | None:
    """`on_trust` gets each version of the clients' authorities, before any handshake uses it."""
    flags = {
        "--tls-cert": settings.tls_cert,
        "--tls-key": settings.tls_key,
        "--tls-client-ca": settings.tls_client_ca,
    }
    paths = {flag: Path(path).expanduser() for flag, path in flags.items() if path is not None}
    if not paths:
        return None
    if settings.tls_cert is None or settings.tls_key is None:
        raise StartupError("TLS needs both --tls-cert and --tls-key")
    if all(address.startswith("unix:") for address in (*settings.listen, *settings.http_listen)):
        raise StartupError("a Unix socket takes no TLS; drop --tls-cert, or --listen on a port")
    return Rotating(paths, partial(_checked, paths, on_trust))


def _checked(
    paths: dict[str, Path],
    on_trust: Callable[[bytes], None],
    chain: bytes,
    key: bytes,
    authorities: bytes | None = None,
) -> Certificate:
    """Have OpenSSL look at the files, since gRPC would not say what is wrong with them."""
    chain_path, key_path = paths["--tls-cert"], paths["--tls-key"]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(chain_path, key_path, password=_refuse_password)
        # It takes paths, not bytes, so it may have seen newer files than we did.
        unchanged = (chain_path.read_bytes(), key_path.read_bytes()) == (chain, key)
    except OSError as error:
        mismatch = "MISMATCH" in str(error) or "NO_CERTIFICATE" in str(error)
        what = "is not the key of" if mismatch else "is not a PEM key, or this is no certificate:"
        raise ValueError(f"--tls-key {key_path} {what} --tls-cert {chain_path}") from error
    if not unchanged:
        raise ValueError(f"--tls-cert {chain_path} or its key changed while it was read")
    if authorities is not None:
        try:
            context.load_verify_locations(cadata=authorities.decode("ascii", errors="ignore"))
        except (OSError, ValueError) as error:
            path = paths["--tls-client-ca"]
            raise ValueError(f"--tls-client-ca {path} holds no PEM certificate") from error
        context.verify_mode = ssl.CERT_REQUIRED
        # A session that resumes from a ticket has lost the client's intermediate certificates.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
        on_trust(authorities)
    return Certificate(chain, key, authorities, context)


def _refuse_password() -> NoReturn:
    raise ValueError("--tls-key is encrypted; give the key without a password")
