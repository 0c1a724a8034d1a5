"""The metadata of a call: the bearer token, the client's own and the call's own."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from tokenwire.text_files import is_bearer_token

Pairs: TypeAlias = tuple[tuple[str, str | bytes], ...]
Metadata: TypeAlias = Mapping[str, str | bytes] | Iterable[tuple[str, str | bytes]]
Token: TypeAlias = str | Callable[[], str] | None

_KEY = re.compile(r"[0-9a-z_.-]+")
_TEXT = re.compile(r"[ -~]*")


def checked(metadata: Metadata | None) -> Pairs:
    """Return the pairs as gRPC takes them. Its own complaint would quote each, even the token."""
    given = metadata.items() if isinstance(metadata, Mapping) else metadata or ()
    pairs = tuple((key.lower(), value) for key, value in given)
    for key, value in pairs:
        if not _KEY.fullmatch(key):
            raise ValueError(f"metadata: the key {key!r} may hold only letters, digits and _.-")
        kind = bytes if key.endswith("-bin") else str
        if not isinstance(value, kind):
            raise TypeError(f"metadata: {key} must be {kind.__name__}, not {type(value).__name__}")
        if isinstance(value, str) and not _TEXT.fullmatch(value):
            raise ValueError(f"metadata: {key} must be printable ASCII")
    return pairs


def authorization(token: Token) -> Pairs:
    if (text := token() if callable(token) else token) is None:
        return ()
    if not is_bearer_token(text := text.strip()):
        raise ValueError("token: must be printable ASCII, with no spaces")
    return (("authorization", f"Bearer {text}"),)


def overlay(base: Pairs, top: Pairs) -> Pairs:
    """Join two sets of pairs. A key of `top` replaces all the values that it has in `base`."""
    replaced = {key for key, _ in top}
    return (*(pair for pair in base if pair[0] not in replaced), *top)
