"""`--token-file`: bearer tokens, each of which is a tenant."""

import hashlib
from collections.abc import Mapping
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import TypeAlias

from tokenwire.text_files import bearer_tokens, decode, listed_lines
from tokenwire_server.core.errors import StartupError
from tokenwire_server.core.tenants import Tenant
from tokenwire_server.security.rotation import Rotating

# The key is a token's digest, so the time of a lookup tells nothing of how near a guess came.
TenantsByToken: TypeAlias = Mapping[str, Tenant]


def digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def token_file(file: str) -> Rotating[TenantsByToken]:
    path = Path(file).expanduser()
    tokens = Rotating({"--token-file": path}, partial(_parse, path, {}), _still_listed)
    if not tokens.current():
        raise StartupError(f"--token-file {path} holds no token; put one on each line")
    return tokens


def _parse(path: Path, names: dict[str, str], content: bytes) -> TenantsByToken:
    """`names` keeps each token's name, so that an edit credits no tenant with another's usage."""
    try:
        lines = {digest(token): line for token, line in bearer_tokens(content).items()}
    except ValueError as error:
        raise ValueError(f"--token-file {path}: {error}") from error
    # Even a hash would give a weak token away, so the name that is shown is the line's number.
    taken = set(names.values())
    for key in lines.keys() - names.keys():
        suffixes = chain([""], (f".{number}" for number in count(2)))
        candidates = (f"token-{lines[key]}{suffix}" for suffix in suffixes)
        names[key] = next(name for name in candidates if name not in taken)
    return {
        key: Tenant(id=f"token:{key}", cache_key=f"token:{key}", name=names[key]) for key in lines
    }


def _still_listed(valid: TenantsByToken, content: bytes) -> TenantsByToken:
    """A broken file adds no token, since any of its lines may be debris."""
    listed = map(digest, listed_lines(decode(content, errors="replace")))
    return {key: valid[key] for key in listed if key in valid}
