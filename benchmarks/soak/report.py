"""The soak's verdicts."""

import statistics
from typing import TypeAlias

Checks: TypeAlias = dict[str, bool]  # Each line of the report maps to whether its bound held.


def spread(seconds: list[float]) -> str:
    if not seconds:
        return "none"
    median = statistics.median(seconds)
    return f"{len(seconds)}, median {median:.2f} s, slowest {max(seconds):.2f} s"


def show(checks: Checks) -> bool:
    for line, passed in checks.items():
        print("ok    " if passed else "MISSED", line, flush=True)
    return all(checks.values())
