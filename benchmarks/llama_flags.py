"""Find the flags with which `llama-server` does best on each figure, and remember them."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.workloads import WORKLOADS, Figure
from tools.workspace import CACHE, pinned


@dataclass(frozen=True)
class Candidates:
    """The flags to try. A trial takes the best of `starts`, then each of `additions` that helps."""

    starts: Sequence[str]
    additions: Sequence[str] = ("-fa off",)


def _slots(count: int, context: int, unified: bool = False) -> str:
    # `-cram 0` spares it from saving each finished prompt, which no later request needs.
    return f"-np {count} -c {context} -cram 0{' -kvu' * unified}"


_ONE_SLOT = _slots(1, 2048)
_READ_THE_FILE = "--load-mode none"
# This index is shared by all requests, so it learns the keys of a schema.
_SHARED_DRAFTS = (
    "--spec-type ngram-mod --spec-ngram-mod-n-match 3"
    " --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 6"
)
_LONG_DRAFTS = "--spec-type ngram-simple"
_SHORT_DRAFTS = f"{_LONG_DRAFTS} --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 16"
# With its default of 4 slots, the long prompt would wait until one of the 4 streams ends.
_FIVE_SLOTS = "-np 5 -c 4096 -kvu"

_CANDIDATES = {
    "plain-1": Candidates([_ONE_SLOT], ["-fa off", _READ_THE_FILE, _SHORT_DRAFTS]),
    "plain-4": Candidates([_slots(4, 2048), _slots(4, 2048, unified=True)]),
    "plain-16": Candidates([_slots(16, 8192), _slots(16, 8192, unified=True)]),
    "prefill": Candidates([_ONE_SLOT], ["-fa off", "-ub 128"]),
    "extraction": Candidates([_ONE_SLOT, f"{_ONE_SLOT} {_SHARED_DRAFTS}"]),
    # Each slot computes a cold prompt for itself, so more slots only add to the work.
    "cold-prefix": Candidates([_ONE_SLOT, _slots(2, 2048)]),
    "rewriting": Candidates([f"{_ONE_SLOT} {_LONG_DRAFTS}", f"{_ONE_SLOT} {_SHORT_DRAFTS}"]),
    "warm-prefix": Candidates([_slots(8, 8192), _slots(8, 8192, unified=True)], additions=()),
    "conversation": Candidates([_ONE_SLOT]),
    "long-prompt": Candidates([_FIVE_SLOTS, f"{_FIVE_SLOTS} -b 32"]),
}


def without_speculation(name: str) -> Candidates:
    """A mapped file is resident beside its repacked copy, so reading it instead is tried too."""
    additions = (*_CANDIDATES[name].additions, _READ_THE_FILE)
    kept = [flags for flags in dict.fromkeys(additions) if "--spec" not in flags]
    return replace(_CANDIDATES[name], additions=kept)


async def run_trial(
    name: str,
    run: Callable[[str], Awaitable[dict[Figure, float]]],
    candidates: Candidates | None = None,
) -> dict[Figure, str]:
    """Run a workload once with each candidate, and return the best flags for each figure."""
    candidates, figures = candidates or _CANDIDATES[name], WORKLOADS[name].figures
    tried = {flags: await run(flags) for flags in candidates.starts}

    def best(figure: Figure) -> str:
        return max(tried, key=lambda flags: figure.speed(tried[flags][figure]))

    for addition in candidates.additions:
        for leader in dict.fromkeys(map(best, figures)):
            tried[f"{leader} {addition}"] = await run(f"{leader} {addition}")
    return {figure: best(figure) for figure in figures}


def remember(name: str, threads: int, best: dict[Figure, str]) -> None:
    file = _cache_file(name, threads)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(list(best.values())))


def recall(name: str, threads: int) -> dict[Figure, str]:
    """Return the best flags of the last trial of a workload, or nothing if there was none."""
    file = _cache_file(name, threads)
    if not file.exists():
        return {}
    return dict(zip(WORKLOADS[name].figures, json.loads(file.read_text()), strict=True))


def _cache_file(name: str, threads: int) -> Path:
    conditions = repr((pinned("llama-cpp-python"), threads, _CANDIDATES[name]))
    key = hashlib.sha256(conditions.encode()).hexdigest()[:12]
    return CACHE / "llama-server-flags" / f"{name}-{key}.json"
