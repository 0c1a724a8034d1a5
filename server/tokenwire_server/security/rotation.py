"""A value that is read from files, and follows them as they are replaced."""

import logging
import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, TypeVar

from tokenwire_server.core.errors import StartupError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Rotating(Generic[T]):
    """Files that are read at each use, since no timestamp survives every way of replacing one."""

    def __init__(
        self,
        paths: Mapping[str, Path],
        parse: Callable[..., T],
        salvage: Callable[..., T] | None = None,
    ) -> None:
        """`paths` are by flag. `parse` takes their contents, and may raise `ValueError`.

        While the files are invalid, `salvage` takes the last valid value and their contents, and
        returns the part that still holds. Unreadable files count as empty. Without `salvage`, the
        last valid value stands whole.
        """
        self._paths, self._parse, self._salvage = paths, parse, salvage
        self._complaint = ""
        try:
            self._contents: list[bytes] | None = self._read()
            self._value = self._last_valid = parse(*self._contents)
        except ValueError as error:
            raise StartupError(str(error)) from error

    def current(self) -> T:
        """Return the same object for as long as the files stay the same."""
        contents = None
        try:
            if (contents := self._read()) != self._contents:
                self._value = self._last_valid = self._parse(*contents)
                self._contents, self._complaint = contents, ""
                log.info("read %s again", " and ".join(self._paths))
        except ValueError as error:
            self._fall_back(contents, str(error))
        return self._value

    def _fall_back(self, contents: list[bytes] | None, complaint: str) -> None:
        if self._salvage:
            self._value = self._salvage(self._last_valid, *contents or [b""] * len(self._paths))
            self._contents = contents
        if complaint != self._complaint:
            kept = "only what is still valid" if self._salvage else "what was last valid"
            log.warning("%s; until that is fixed, %s stays in use", complaint, kept)
        self._complaint = complaint

    def _read(self) -> list[bytes]:
        contents = []
        for flag, path in self._paths.items():
            try:
                if not stat.S_ISREG(path.stat().st_mode):  # A pipe is empty the second time.
                    raise ValueError(f"{flag} {path} is read again and again, so it must be a file")
                contents.append(path.read_bytes())
            except OSError as error:
                raise ValueError(f"{flag} {path}: {error.strerror}") from error
        return contents
