"""Machine code on disk. An entry is used only if it is whole and nobody else could write it."""

import hashlib
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tokenwire_backends.loading.host import is_private

log = logging.getLogger(__name__)

_MAX_AGE_SECONDS = 30 * 24 * 3600
_DIGEST_BYTES = 32


def cached(folder: Path | None, key: str, build: Callable[[], bytes]) -> bytes:
    """Return the code for `key`, and build it unless `folder` has it."""
    if folder is None:
        return build()
    path = folder / f"{key}.code"
    with suppress(OSError), open(path, "rb", opener=_open) as file:
        entry = file.read() if is_private(os.fstat(file.fileno())) else b""
        if entry[:_DIGEST_BYTES] == _digest(key, code := entry[_DIGEST_BYTES:]):
            return code
    code = build()
    try:
        for old in folder.glob("*.code"):
            with suppress(FileNotFoundError):  # Another replica may be at the same work.
                if old == path or old.lstat().st_mtime < time.time() - _MAX_AGE_SECONDS:
                    old.unlink()
        # A write that is cut short fails its digest, so it needs no temporary file.
        with suppress(FileExistsError), open(path, "xb", opener=_open) as file:
            file.write(_digest(key, code) + code)
    except OSError as error:
        log.warning("cannot keep compiled code, so the next start compiles again: %s", error)
    return code


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
