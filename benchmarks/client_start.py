"""Measure how long a new Python takes to import the client, and to run a command."""

import subprocess
import sys
import time
from statistics import median

from benchmarks.tables import print_table

_RUNS = 21
_COMMANDS = {
    "Python alone": ("-c", "pass"),
    "`import tokenwire`": ("-c", "import tokenwire"),
    "`tokenwire --version`": ("-m", "tokenwire", "--version"),
}


def measure() -> None:
    rows = [
        [name, f"{median(_seconds(arguments) for _ in range(_RUNS)) * 1000:.0f}"]
        for name, arguments in _COMMANDS.items()
    ]
    print_table("Client start", ["a new process", "ms"], rows)


def _seconds(arguments: tuple[str, ...]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start
