"""Send all that the process logs or prints to standard error through the log's relay."""

import logging
import os
import subprocess
import sys
import termios
import threading
import tty
from contextlib import suppress

from tokenwire_server.telemetry import log_relay
from tokenwire_server.telemetry.log_formats import FORMATTERS, escape

log = logging.getLogger(__name__)

_STDOUT, _STDERR = 1, 2
_CLOSE_SECONDS = log_relay.LINGER_SECONDS + 2


class Output:
    def __init__(self, log_format: str) -> None:
        self.dropped_lines = 0
        self._is_json = log_format == "json"
        os.environ.setdefault("NO_COLOR", "1")  # The relay would escape the codes.
        if self._is_json:
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        reader, writer = _terminal() if os.isatty(_STDERR) and not self._is_json else os.pipe()
        self._relay = subprocess.Popen(
            [sys.executable, "-P", "-m", log_relay.__name__, log_format, str(reader)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[reader],
            encoding="utf-8",
            errors="backslashreplace",
            start_new_session=True,
        )
        self._originals = {descriptor: os.dup(descriptor) for descriptor in self._captured()}
        self._redirect(writer)
        os.close(reader)

        assert self._relay.stdin
        self._entries = self._relay.stdin
        self._handler = logging.StreamHandler(self._entries)
        self._handler.setFormatter(FORMATTERS[log_format])
        logging.basicConfig(handlers=[self._handler], level=logging.WARNING)
        logging.captureWarnings(self._is_json)
        for package in ("tokenwire_server", "tokenwire_backends"):
            logging.getLogger(package).setLevel(logging.INFO)
        threading.Thread(target=self._follow_relay, name="log-relay", daemon=True).start()

    @property
    def relay_pid(self) -> int:
        return self._relay.pid

    def fail(self, error: Exception) -> None:
        """Write the one line that tells why the server cannot start."""
        if self._is_json:
            logging.critical("%s", error)
        else:
            self._handler.stream.write(f"Error: {escape(str(error))}\n")

    def close(self) -> None:
        """Wait for the last lines to be written, but not for a reader that has stopped."""
        logging.disable()
        with suppress(OSError):
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
        self._redirect(os.open(os.devnull, os.O_WRONLY))
        with suppress(OSError, subprocess.TimeoutExpired):
            self._entries.close()
            self._relay.wait(_CLOSE_SECONDS)

    def _redirect(self, target: int) -> None:
        for descriptor in self._originals:
            os.dup2(target, descriptor)
        os.close(target)

    def _captured(self) -> list[int]:
        """Standard output is part of the log if it goes to the same place, or must be JSON too."""
        has_spans = "console" in os.environ.get("OTEL_TRACES_EXPORTER", "").lower()
        is_log = os.path.sameopenfile(_STDOUT, _STDERR) or (self._is_json and not has_spans)
        return [_STDOUT, _STDERR] if is_log else [_STDERR]

    def _follow_relay(self) -> None:
        assert self._relay.stdout
        for count in self._relay.stdout:
            self.dropped_lines = int(count)
        if self._entries.closed:
            return
        # A log that can block is better than none.
        for descriptor, original in self._originals.items():
            os.dup2(original, descriptor)
        self._handler.stream = sys.stderr
        log.warning("the log's relay has ended, so the server now writes to standard error itself")


def _terminal() -> tuple[int, int]:
    """Open a pseudo-terminal of the real one's size, since progress bars show only on one."""
    reader, writer = os.openpty()
    tty.setraw(writer)
    termios.tcsetwinsize(writer, termios.tcgetwinsize(_STDERR))
    return reader, writer
