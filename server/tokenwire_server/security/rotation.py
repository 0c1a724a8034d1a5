"""A value that is read from files, and follows them as they are replaced."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, TypeVar

from tokenwire_server.core.errors import StartupError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Rotating(Generic[T]):
    """It reads the files at each use. They are small, and no timestamp survives every way of
    replacing one. While they are missing or invalid, the last valid value stands."""

    def __init__(self, paths: Mapping[str, Path], parse: Callable[..., T]) -> None:
        """`paths` are by flag. `parse` takes their contents, and may raise `ValueError`."""
        self._paths, self._parse = paths, parse
        self._complaint = ""
        try:
            self._contents = self._read()
            self._value = parse(*self._contents)
        except ValueError as error:
            raise StartupError(str(error)) from error

    def current(self) -> T:
        """Return the same object for as long as the files stay the same."""
        try:
            if (contents := self._read()) != self._contents:
                self._value, self._contents = self._parse(*contents), contents
                log.info("read %s again", " and ".join(self._paths))
            self._complaint = ""
        except ValueError as error:
            if str(error) != self._complaint:
                log.warning("%s; what was last valid stays in use", error)
            self._complaint = str(error)
        return self._value

    def _read(self) -> list[bytes]:
        contents = []
        for flag, path in self._paths.items():
            try:
                contents.append(path.read_bytes())
            except OSError as error:
                raise ValueError(f"{flag} {path}: {error.strerror}") from error
        return contents
