"""The process that writes the server's standard error, and drops lines rather than make it wait.

It is not a thread, since a thread would stop with a frozen interpreter and die with a crash, just
when the last lines matter most. Finished entries arrive on standard input, and all that libraries
and child processes print arrives on another descriptor. The count of dropped lines goes back on
standard output.
"""

import codecs
import logging
import os
import re
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tokenwire_server.telemetry.log_formats import FORMATTERS, escape

_STDIN, _STDOUT, _STDERR = range(3)
_BACKLOG_BYTES = 2**20
_READ_BYTES = 2**16
# Once the server has gone, its children may print for this long, and then a reader has this long.
_CHILDREN_SECONDS, _READER_SECONDS = 1, 2
LINGER_SECONDS = _CHILDREN_SECONDS + _READER_SECONDS
# A progress bar redraws itself with these.
_CURSOR_MOVES = re.compile(r"(\r|\x1b\[A)")


class _Backlog:
    """A bounded buffer, and the thread that empties it into standard error."""

    def __init__(self, log_format: str) -> None:
        self._log_format = log_format
        self._pending = bytearray()
        self._dropped = self._untold = 0
        self._closed = False
        self._changed = threading.Condition()
        self._writer = threading.Thread(target=self._write_until_closed, daemon=True)
        self._writer.start()

    def put(self, text: str) -> None:
        with self._changed:
            if len(self._pending) < _BACKLOG_BYTES:
                self._pending += text.encode()
                self._changed.notify()
            else:
                self._drop(text.count("\n"))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._writer.join(_READER_SECONDS)

    def _drop(self, lines: int) -> None:
        self._dropped += lines
        self._untold += lines
        with suppress(OSError):  # A frozen server does not read this.
            os.write(_STDOUT, b"%d\n" % self._dropped)

    def _write_until_closed(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending or self._closed)
                lines, self._pending = self._pending, bytearray()
                untold = self._untold
            if not lines:
                return
            try:
                _write(lines)
                if untold:
                    notice = f"dropped {untold} lines of the log, which standard error did not take"
                    _write(bytearray(_warning(self._log_format, __package__, notice).encode()))
            except OSError:  # The reader has gone, or the disk is full.
                with self._changed:
                    self._drop(lines.count(b"\n"))
            else:
                with self._changed:
                    self._untold -= untold


class _Source:
    """A descriptor to read, and the way in which its text goes into the log."""

    def __init__(self, descriptor: int, render: Callable[[str], str]) -> None:
        self._descriptor, self._render = descriptor, render
        self._by_line = not os.isatty(descriptor)  # A progress bar never ends its line.
        self._decode = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode
        self._unfinished = ""
        self.ended = False

    def fileno(self) -> int:
        return self._descriptor

    def read(self) -> str:
        try:
            data = os.read(self._descriptor, _READ_BYTES)
        except OSError:  # This is how a pseudo-terminal ends on Linux.
            data = b""
        self.ended = not data
        text = self._unfinished + self._decode(data)
        end = text.rfind("\n") + 1 if self._by_line else len(text)
        self._unfinished = text[end:]
        return self._render(text[:end])

    def flush(self, above: int = 0) -> str:
        """Give up waiting for the end of a line, if it has more than `above` characters."""
        if len(self._unfinished) <= above:
            return ""
        line, self._unfinished = self._unfinished, ""
        return self._render(line + "\n")


def _write(data: bytearray) -> None:
    """Write the data, and leave in it what an error kept from being written."""
    while data:
        try:
            del data[: os.write(_STDERR, data)]
        except BlockingIOError:  # Whoever shares the descriptor may have made it non-blocking.
            select.select((), (_STDERR,), ())


def _warning(log_format: str, logger: str | None, message: str) -> str:
    record = logging.makeLogRecord({"name": logger, "levelname": "WARNING", "msg": message})
    return FORMATTERS[log_format].format(record) + "\n"


def _as_json(text: str) -> str:
    return "".join(_warning("json", "stderr", line) for line in text.splitlines() if line.strip())


def _for_terminal(text: str) -> str:
    parts = _CURSOR_MOVES.split(text)
    parts[::2] = map(escape, parts[::2])
    return "".join(parts)


def _as_text(text: str) -> str:
    return escape(re.sub("\r\n?", "\n", text))


def _relay(log_format: str, descriptor: int) -> None:
    # A service manager signals all of a service's processes, and the drain still has to be logged.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, signal.SIG_IGN)
    os.set_blocking(_STDOUT, False)
    as_text = _for_terminal if os.isatty(descriptor) else _as_text
    printed = _Source(descriptor, _as_json if log_format == "json" else as_text)
    entries, backlog = _Source(_STDIN, str), _Backlog(log_format)
    while not entries.ended:
        ready, _, _ = select.select([each for each in (printed, entries) if not each.ended], (), ())
        for source in ready:
            backlog.put(source.read())
        backlog.put(printed.flush(above=_READ_BYTES))
    deadline = time.monotonic() + _CHILDREN_SECONDS
    while not printed.ended and (seconds := deadline - time.monotonic()) > 0:
        if select.select([printed], (), (), seconds)[0]:
            backlog.put(printed.read())
    backlog.put(printed.flush())
    backlog.close()


if __name__ == "__main__":
    _relay(sys.argv[1], int(sys.argv[2]))
