"""The bearer tokens that may call."""

import hashlib
import hmac
from functools import partial
from itertools import product
from pathlib import Path

from tokenwire.text_files import bearer_tokens
from tokenwire_server.core.errors import StartupError
from tokenwire_server.security.rotation import Rotating


class BearerTokens:
    def __init__(self, file: str) -> None:
        path = Path(file).expanduser()
        self._digests = Rotating({"--token-file": path}, partial(_read_digests, path))
        if not self._digests.current():
            raise StartupError(f"--token-file {path} holds no token; put one on each line")

    def admit(self, authorization: str, api_key: str = "") -> bool:
        """Take the value of each header. One valid token is enough."""
        scheme, _, token = authorization.partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", api_key]
        # Digests are all of one length, and the sum looks at each, so the time tells nothing.
        pairs = product(map(_digest, offered), self._digests.current())
        return sum(hmac.compare_digest(*pair) for pair in pairs) > 0


def _read_digests(path: Path, content: bytes) -> list[bytes]:
    try:
        return [_digest(token) for token in bearer_tokens(content)]
    except ValueError as error:
        raise ValueError(f"--token-file {path}: {error}") from error


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
