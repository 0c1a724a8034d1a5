"""Notice that a model's files have changed, before their new bytes reach an answer."""

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenwire_backends.errors import EngineDead, LoadError


class WatchedFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._descriptors = {path: os.open(path, os.O_RDONLY) for path in paths}
        for descriptor in self._descriptors.values():
            weakref.finalize(self, os.close, descriptor)
        self._states = {path: _state(each) for path, each in self._descriptors.items()}

    def check(self) -> None:
        """Raise if a file was written to. A mapping outlives a file that is only renamed over."""
        for path, descriptor in self._descriptors.items():
            if _state(descriptor) != self._states[path]:
                hint = "replace a model by renaming a new file over it"
                raise EngineDead(f"{path.name} was written to while it was served; {hint}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raise if a path now names other bytes, whatever else the block made of them."""
        try:
            yield
        finally:
            for path, state in self._states.items():
                if not path.exists() or _state(path) != state:
                    raise LoadError(f"{path.name} changed while it was loading; start again")


def _state(file: Path | int) -> tuple[int, int, int]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns
