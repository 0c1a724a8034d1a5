"""Whose a client's certificate is."""

from functools import lru_cache

from cryptography import x509

from tokenwire_server.core.errors import CallError, Reason

MAX_CACHED_CERTIFICATES = 4096


@lru_cache(MAX_CACHED_CERTIFICATES)
def identities(pem: bytes) -> tuple[str, ...]:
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
    except ValueError as error:
        message = f"the client's certificate is malformed: {error}"
        raise CallError(Reason.UNKNOWN_CALLER, message) from error
    names = (
        [name.value for name in alternatives if isinstance(name, x509.UniformResourceIdentifier)]
        or [name.value for name in alternatives if isinstance(name, x509.DNSName)]
        or ([subject] if subject else [str(name.value) for name in alternatives])
    )
    if not names:
        raise CallError(Reason.UNKNOWN_CALLER, "the client's certificate names no one")
    return tuple(names)
