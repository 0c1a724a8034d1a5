"""Whose a client's certificate is, and whether its authority is still trusted."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm

from tokenwire_server.core.errors import CallError, Reason

MAX_CACHED_CERTIFICATES = 4096

# As in OpenSSL, a block starts at the start of a line, so one that is commented out is no block.
_PEM = re.compile(
    rb"^(?:\xef\xbb\xbf)?(-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----)", re.M
)


class ClientCertificates:
    """TLS checks a certificate once, and its connection may outlive the authority that signed it.

    So once an authority has left `--tls-client-ca`, each call is checked against those that remain.
    """

    def __init__(self, file: str) -> None:
        self._path = Path(file).expanduser()
        self._ever_trusted: set[bytes] = set()

    def note_trusted(self, authorities: bytes) -> None:
        """Take the content of the file whenever handshakes begin to use it."""
        self._ever_trusted |= _blocks(authorities)

    def names(self, chain: Sequence[bytes]) -> tuple[str, ...]:
        """Return the client's names, or raise `CallError`. `chain` is PEM, the leaf first."""
        try:
            trusted = _blocks(self._path.read_bytes())
        except OSError:
            trusted = frozenset()
        if not (trusted >= self._ever_trusted or _is_signed(tuple(chain), trusted)):
            message = "the authority of the client's certificate is no longer trusted"
            raise CallError(Reason.UNKNOWN_CALLER, message)
        return _names(chain[0])


@lru_cache(1)
def _blocks(content: bytes) -> frozenset[bytes]:
    return frozenset(_PEM.findall(content))


@lru_cache(MAX_CACHED_CERTIFICATES)
def _is_signed(chain: tuple[bytes, ...], trusted: frozenset[bytes]) -> bool:
    """Follow the signatures from the client's certificate. The handshake has checked the rest."""
    authorities, intermediates = _load(trusted), _load(_PEM.findall(b"".join(chain[1:])))
    reached = _load(chain[:1])
    while reached:
        if reached & authorities or _issuers(reached, authorities):
            return True
        reached = _issuers(reached, intermediates)
        intermediates -= reached
    return False


def _load(blocks: Iterable[bytes]) -> set[x509.Certificate]:
    certificates = set()
    for block in blocks:
        with suppress(ValueError):  # A damaged certificate vouches for no one.
            certificates.add(x509.load_pem_x509_certificate(block))
    return certificates


def _issuers(signed: set[x509.Certificate], among: set[x509.Certificate]) -> set[x509.Certificate]:
    issuers = set()
    for certificate in signed:
        for issuer in among:
            with suppress(ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
                certificate.verify_directly_issued_by(issuer)
                issuers.add(issuer)
    return issuers


@lru_cache(MAX_CACHED_CERTIFICATES)
def _names(pem: bytes) -> tuple[str, ...]:
    """Return the names that a renewal keeps: the URIs, else the DNS names, else the subject."""
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        alternatives = [
            name
            for extension in certificate.extensions
            if isinstance(extension.value, x509.SubjectAlternativeName)
            for name in extension.value
        ]
        subject = certificate.subject.rfc4514_string()
    except (ValueError, x509.InvalidVersion, x509.UnsupportedGeneralNameType) as error:
        message = f"the client's certificate cannot be read: {error}"
        raise CallError(Reason.UNKNOWN_CALLER, message) from error
    names = (
        [name.value for name in alternatives if isinstance(name, x509.UniformResourceIdentifier)]
        or [name.value for name in alternatives if isinstance(name, x509.DNSName)]
        or ([subject] if subject else [str(name.value) for name in alternatives])
    )
    if not names:
        raise CallError(Reason.UNKNOWN_CALLER, "the client's certificate names no one")
    return tuple(names)
