"""What a step costs by its number of tokens, measured on the engine that will serve."""

import time
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np

from tokenwire_backends.interface import Job, Sampling
from tokenwire_backends.runtime.runner import Runner, Scheduled, Segment
from tokenwire_backends.runtime.sequence import Sequence

# The last two lie where a CPU is bound by arithmetic, and so give what a draft costs a full batch.
_MEASURED_SIZES = (1, 4, 8, 16, 32)
_MOST_REPEATS = 5
_SECONDS_PER_SIZE = 0.12
# Whatever a noisy measurement says, one more token is neither free nor a whole step.
_LEAST_TOKEN_COST, _MOST_TOKEN_COST = 0.02, 0.7


class StepCosts:
    """A piecewise linear curve, in units of a step of one token."""

    def __init__(self, seconds: Mapping[int, float]) -> None:
        """Fit the curve to `seconds`, a step's duration at two or more rising sizes from 1 up."""
        self._sizes, self.seconds = list(seconds)[:-1], seconds[1]
        self._slopes, self._costs = [], [1.0]
        for low, high in pairwise(seconds):
            slope = (seconds[high] - seconds[low]) / (high - low) / seconds[1]
            self._slopes.append(min(max(slope, _LEAST_TOKEN_COST), _MOST_TOKEN_COST))
            self._costs.append(self._costs[-1] + self._slopes[-1] * (high - low))

    @classmethod
    def measure(cls, runner: Runner, hidden_size: int = 0) -> Self:
        """Time the model. This also pages its weights in before the first caller has to.

        A layer for multi-token prediction needs hidden states of `hidden_size` with its tokens.
        """
        sizes = {min(size, runner.sizes.context_length) for size in _MEASURED_SIZES}
        time_step = partial(_time_step, runner, hidden_size)
        time_step(1)
        return cls({size: _best_time(partial(time_step, size)) for size in sorted(sizes)})

    def of(self, tokens: int) -> float:
        piece = bisect_right(self._sizes, tokens) - 1
        return self._costs[piece] + self._slopes[piece] * (tokens - self._sizes[piece])

    def least_increase(self, tokens: int) -> float:
        """Return the least that any token beyond these adds to a step."""
        return min(self._slopes[bisect_right(self._sizes, tokens) - 1 :])

    def __str__(self) -> str:
        return (
            f"a step of 4 tokens costs {self.of(4):.1f} single steps, and of 16, {self.of(16):.1f}"
        )


def _best_time(time_step: Callable[[], float]) -> float:
    times = [time_step()]
    while len(times) < _MOST_REPEATS and sum(times) < _SECONDS_PER_SIZE:
        times.append(time_step())
    return min(times)


def _time_step(runner: Runner, hidden_size: int, tokens: int) -> float:
    """Time a greedy decode with as long a draft as the engine takes."""
    sequence = Sequence.of(
        Job(prompt_ids=(0,), sampling=Sampling(temperature=0), max_tokens=tokens)
    )
    segment = Segment(0, 0, range(tokens), logit_rows=tokens, block_table=range(tokens))
    segment.draft_tokens = min(tokens - 1, runner.kv_store.max_draft_tokens)
    segment.hidden = np.ones((tokens, hidden_size), np.float32) if hidden_size else None
    started = time.perf_counter()
    runner.run([Scheduled(sequence, segment)])
    seconds = time.perf_counter() - started
    runner.forget(sequence)
    runner.kv_store.free(0)
    return seconds
