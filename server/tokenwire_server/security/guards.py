"""What stands between a port and the model. Every API has the same."""

from typing import NamedTuple, Self

from tokenwire_server.security.rotation import Rotating
from tokenwire_server.security.tls import Certificate, certificate_files
from tokenwire_server.security.tokens import BearerTokens
from tokenwire_server.settings import Settings


class Guards(NamedTuple):
    tokens: BearerTokens | None
    certificate: Rotating[Certificate] | None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        tokens = None if settings.token_file is None else BearerTokens(settings.token_file)
        return cls(tokens, certificate_files(settings))
