"""Write text that came from a server. A pipe gets it exactly, and a terminal cannot obey it."""

import re
import sys
from typing import IO, Any, TextIO

import click

# These are the C0 and C1 controls, less the tab and the two spellings of a line's end.
_CONTROL = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class CommandError(click.ClickException):
    def show(self, file: IO[Any] | None = None) -> None:
        write_error(self.message)


def write(text: str) -> None:
    _write(sys.stdout, text)


def write_aside(text: str) -> None:
    """Write to standard error, dimly on a terminal."""
    _write(sys.stderr, text, dim=True)


def write_error(message: str) -> None:
    _write(sys.stderr, f"Error: {message}\n")


def _write(stream: TextIO, text: str, *, dim: bool = False) -> None:
    """`click.echo` does the opposite: it strips escape codes from a pipe, and only from a pipe."""
    if stream.isatty():
        # This spelling keeps JSON valid.
        text = _CONTROL.sub(lambda control: f"\\u{ord(control[0]):04x}", text)
        text = click.style(text, dim=True) if dim else text
    stream.buffer.write(text.encode(errors="backslashreplace"))
    stream.buffer.flush()
