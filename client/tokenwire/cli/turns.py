"""Read the user's turns of a chat."""

import select
import sys
from collections.abc import Iterator
from contextlib import suppress

from tokenwire.cli import output

# The lines of a paste follow each other sooner than anybody types.
_PASTE_SECONDS = 0.05


def read_turns() -> Iterator[str]:
    """Yield each line of a pipe, or each line or pasted paragraph of a terminal, until its end."""
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` editing and history)
    while True:
        try:
            turn = _paragraph() if interactive else input()
        except KeyboardInterrupt:
            output.write_aside("\n(Ctrl-D exits)\n")
            continue
        except EOFError:
            output.write("\n" if interactive else "")
            return
        if turn := turn.strip():
            yield turn


def _paragraph() -> str:
    lines = [input("> ")]
    with suppress(OSError):  # Windows can select only sockets.
        while select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
            lines.append(input(". "))
    return "\n".join(lines)
