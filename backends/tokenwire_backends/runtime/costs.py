"""What a step costs by its number of tokens, measured on the engine that will serve."""

import time
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Self, TypeAlias

import numpy as np

from tokenwire_backends.interface import Job, Sampling
from tokenwire_backends.runtime.runner import Runner, Scheduled, Segment
from tokenwire_backends.runtime.sequence import Sequence

_Step: TypeAlias = tuple[int, int]  # A step has some tokens, after a history of some more.

# The last two lie where a CPU is bound by arithmetic, and so give what a draft costs a full batch.
_MEASURED_SIZES = (1, 4, 8, 16, 32)
_MEASURED_HISTORY, _TOKENS_AFTER_HISTORY = 4096, 8
_MAX_REPEATS = 5
_SECONDS_PER_SIZE = 0.12
# Whatever a noisy measurement says, one more token is neither free nor a whole step.
_MIN_TOKEN_COST, _MAX_TOKEN_COST = 0.02, 0.7


class StepCosts:
    """A piecewise linear curve, in units of a step of one token."""

    def __init__(self, seconds: Mapping[int, float], attention_seconds: float = 0) -> None:
        """Fit the curve to `seconds`, a step's duration at two or more rising sizes from 1 up.

        Each token takes `attention_seconds` more for each token of its history.
        """
        self._attention = max(attention_seconds, 0) / seconds[1]
        self._sizes, self.seconds = list(seconds)[:-1], seconds[1]
        self._slopes, self._costs = [], [1.0]
        for low, high in pairwise(seconds):
            slope = (seconds[high] - seconds[low]) / (high - low) / seconds[1]
            self._slopes.append(min(max(slope, _MIN_TOKEN_COST), _MAX_TOKEN_COST))
            self._costs.append(self._costs[-1] + self._slopes[-1] * (high - low))

    @classmethod
    def measure(cls, runner: Runner, hidden_size: int = 0) -> Self:
        """Time the model. This also pages its weights in before the first caller has to.

        A layer for multi-token prediction needs hidden states of `hidden_size` with its tokens.
        """
        context, tokens = runner.sizes.context_length, _TOKENS_AFTER_HISTORY
        sizes = sorted({min(size, context) for size in _MEASURED_SIZES})
        steps, long = [(size, 0) for size in sizes], (tokens, _MEASURED_HISTORY - tokens)
        # Only a paged engine can be given a history that it has not computed.
        if runner.kv_store.block_size > 1 and context >= _MEASURED_HISTORY:
            steps.append(long)
        best = _best_times(partial(_time_step, runner, hidden_size), steps)
        # Noise only adds time, and a step is never quicker than a smaller one.
        seconds = {size: min(best[n, 0] for n in sizes if n >= size) for size in sizes}
        extra = best[long] - seconds[tokens] if long in best else 0
        return cls(seconds, extra / tokens / _MEASURED_HISTORY)

    def of(self, tokens: int, history: float = 0) -> float:
        piece = bisect_right(self._sizes, tokens) - 1
        products = self._costs[piece] + self._slopes[piece] * (tokens - self._sizes[piece])
        return products + self._attention * tokens * history

    def least_increase(self, tokens: int, history: float) -> float:
        """Return the least that any token beyond these adds to a step."""
        return (
            min(self._slopes[bisect_right(self._sizes, tokens) - 1 :]) + self._attention * history
        )

    def __str__(self) -> str:
        return (
            f"a step of 4 tokens costs {self.of(4):.1f} single steps, and of 16, {self.of(16):.1f}"
        )


def _best_times(time_step: Callable[..., float], steps: list[_Step]) -> dict[_Step, float]:
    """Time the steps in turn, so that a busy moment spoils no more than one timing of each."""
    time_step(*steps[0])
    times: dict[_Step, list[float]] = {step: [] for step in steps}
    for _ in range(_MAX_REPEATS):
        for step, own in times.items():
            if sum(own) < _SECONDS_PER_SIZE:
                own.append(time_step(*step))
    return {step: min(own) for step, own in times.items()}


def _time_step(runner: Runner, hidden_size: int, tokens: int, history: int) -> float:
    """Time a greedy decode with as long a draft as the engine takes."""
    sequence = Sequence.of(
        Job(prompt_ids=(0,), sampling=Sampling(temperature=0), max_tokens=tokens)
    )
    # A history is one block over and over. That leaves the arithmetic, which is all that a further
    # token of the same sequence adds.
    table = [0] * (history + tokens) if history else range(tokens)
    segment = Segment(0, history, range(tokens), logit_rows=tokens, block_table=table)
    segment.draft_tokens = min(tokens - 1, runner.kv_store.max_draft_tokens)
    segment.hidden = np.ones((tokens, hidden_size), np.float32) if hidden_size else None
    started = time.perf_counter()
    runner.run([Scheduled(sequence, segment)])
    seconds = time.perf_counter() - started
    runner.forget(sequence)
    runner.kv_store.free(0)
    return seconds
