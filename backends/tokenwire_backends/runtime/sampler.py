"""Choose a job's next token from its logits.

The randomness of a draw is a function of (seed, choice, position), not the state of a generator,
so an answer does not depend on its neighbours or on how its steps were scheduled.
"""

import hashlib
import math
import struct
from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenwire_backends.errors import JobFailed
from tokenwire_backends.interface import Job, Sampling

Logits: TypeAlias = NDArray[np.float32]
Ids: TypeAlias = NDArray[np.intp]
Weights: TypeAlias = NDArray[np.float32]

GUMBEL_BLOCK = 256
_MIN_FINITE = np.finfo(np.float32).min
# NumPy's `cumsum` and `bincount` add one weight at a time, ten times as slowly as `sum` or worse.
_MAX_SERIAL_SUM = 1024
# A trained model's nucleus seldom holds a weight within this factor of a negligible one.
_USUAL_NUCLEUS_MARGIN = 32


class Sampler:
    """One job's sampling state: what its bias, masks and penalties do to the next logits."""

    def __init__(self, job: Job, vocab_size: int) -> None:
        self._job = job
        self._sampling = sampling = job.sampling
        self._answer = array("q")
        self._bias_ids = _as_ids(sampling.logit_bias)
        self._bias = np.fromiter(sampling.logit_bias.values(), np.float32)
        self._banned = _as_ids(job.banned_ids)
        self._banned_early = _as_ids(job.banned_ids | job.ending_ids)
        self._penalized_prompt = np.unique(
            _as_ids(job.prompt_ids if sampling.repetition_penalty != 1 else ())
        )
        self._additive_penalties: Weights | None = None
        if sampling.frequency_penalty or sampling.presence_penalty:
            self._additive_penalties = np.zeros(vocab_size, np.float32)
        self._generated_ids: set[int] = set()

    @property
    def position(self) -> int:
        """Return how many tokens of the answer have been counted."""
        return len(self._answer)

    def choose(self, logits: Logits) -> int:
        """Return the next token, which is yet to be counted. `logits` is overwritten."""
        self.adjust(logits)
        if self._sampling.temperature:
            ids, weights = candidates(logits, self._sampling)
            return draw(ids, weights, self._sampling.seed, self._job.choice, self.position)
        token = int(logits.argmax())
        finite(logits[token])
        return token

    def guess(self, logits: Logits, draft: Sequence[int]) -> tuple[int, float]:
        """Return the token that these logits give after `draft`, and its lead over the runner-up.

        The draw has that position's own noise, so a model whose logits differ by less than the lead
        gives the same token. `logits` is overwritten.
        """
        sampling, position = self._sampling, self.position + len(draft)
        with self._assuming(draft):
            self.adjust(logits, constrained=not draft)  # Only the next token's mask is known.
        if not sampling.temperature:
            return int(logits.argmax()), _lead(logits)
        ids, weights = candidates(logits, sampling)
        token, *rounds = _race(ids, weights, sampling.seed, self._job.choice, position)
        with np.errstate(divide="ignore"):
            return token, sampling.temperature * min(_lead(np.log(each)) for each in rounds)

    def adjust(self, logits: Logits, *, constrained: bool = True) -> None:
        """Apply bias, masks and penalties in place."""
        if self._bias.size:
            logits[self._bias_ids] += self._bias
        banned = self._banned_early if self.position < self._job.min_tokens else self._banned
        if banned.size:
            logits[banned] = -np.inf
        if banned_here := self._job.bans.after(self._job.prompt_ids, self._answer):
            logits[_as_ids(banned_here)] = -np.inf
        if self._job.constraint and constrained:
            np.putmask(logits, self._job.constraint.forbidden(), -np.inf)
        # An id may repeat in these indices, since each repeat writes the same value.
        if (penalty := np.float32(self._sampling.repetition_penalty)) != 1:
            seen = np.concatenate((self._penalized_prompt, self._answer))
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        if self._additive_penalties is not None:
            answer = np.array(self._answer)
            logits[answer] -= self._additive_penalties[answer]

    def count(self, token: int) -> None:
        """Count `token` as the next one of the answer, for the position, bans and penalties."""
        self._answer.append(token)
        if self._additive_penalties is not None:
            self._additive_penalties[token] += self._sampling.frequency_penalty
            if token not in self._generated_ids:
                self._generated_ids.add(token)
                self._additive_penalties[token] += self._sampling.presence_penalty

    def catch_up(self, ids: Sequence[int], answer_start: int) -> None:
        """Count the answer's tokens that were not sampled here, such as resumed and forced ones."""
        for token in ids[answer_start + self.position :]:
            self.count(token)

    @contextmanager
    def _assuming(self, draft: Sequence[int]) -> Iterator[None]:
        """Count the tokens of a draft, only for the length of this block."""
        ids, position, new = _as_ids(draft), self.position, set(draft) - self._generated_ids
        penalties = self._additive_penalties
        saved = 0 if penalties is None else penalties[ids]
        for token in draft:
            self.count(token)
        try:
            yield
        finally:
            del self._answer[position:]
            self._generated_ids -= new
            if penalties is not None:
                penalties[ids] = saved


def candidates(logits: Logits, sampling: Sampling) -> tuple[Ids, Weights]:
    """Return the ids that top-k, top-p and min-p keep, in rising order, and their weights.

    The weights are unnormalised probabilities. `logits` is overwritten.
    """
    ids = top_k_ids(logits, sampling.top_k) if sampling.top_k > 0 else _all_ids(logits.size)
    if is_cut := ids.size < logits.size:
        logits = logits[ids]
    logits -= finite(logits.max())
    logits /= sampling.temperature
    weights = np.exp(logits, out=logits)
    # The best token weighs 1, so each filter comes down to a least weight.
    least = sampling.min_p
    if sampling.top_p < 1:
        least = max(least, _least_nucleus_weight(weights, sampling.top_p))
    if not least:
        return ids, weights
    (kept,) = (weights >= least).nonzero()
    return ids[kept] if is_cut else kept, weights.take(kept)


def draw(ids: Ids, weights: Weights, seed: int, choice: int, position: int) -> int:
    """Pick one of `ids` with a chance proportional to its weight.

    This is two-level Gumbel-max sampling: each weight is divided by its own exponential noise and
    the largest wins, first among blocks of ids and then inside one block, which needs far less
    noise than one level. Unlike a walk along cumulative sums, the result rarely changes when
    rounding nudges the weights.
    """
    return int(ids[0]) if ids.size == 1 else _race(ids, weights, seed, choice, position)[0]


def _race(
    ids: Ids, weights: Weights, seed: int, choice: int, position: int
) -> tuple[int, Weights, Weights]:
    """Return the token that is drawn, the scores of the blocks, and those within its block."""
    block_weights = _block_weights(ids, weights)
    bits = noise_bits(seed, choice, position, GUMBEL_BLOCK + block_weights.size)
    noise = -np.log((np.frombuffer(bits, "<u4") + 0.5) / 2**32)
    blocks = block_weights / noise[GUMBEL_BLOCK:]
    first = int(blocks.argmax()) * GUMBEL_BLOCK
    start, stop = ids.searchsorted((first, first + GUMBEL_BLOCK))
    tokens = weights[start:stop] / noise[ids[start:stop] - first]
    return int(ids[start + tokens.argmax()]), blocks, tokens


def _block_weights(ids: Ids, weights: Weights) -> NDArray[Any]:
    if ids[-1] == ids.size - 1:
        return np.add.reduceat(weights, ids[::GUMBEL_BLOCK])  # No id is missing.
    if ids.size <= _MAX_SERIAL_SUM:
        return np.bincount(ids // GUMBEL_BLOCK, weights)
    bounds = ids.searchsorted(np.arange(0, ids[-1] + 1 + GUMBEL_BLOCK, GUMBEL_BLOCK))
    is_filled = bounds[:-1] < bounds[1:]
    sums: NDArray[np.float64] = np.add.reduceat(weights, bounds[:-1], dtype=np.float64) * is_filled
    return sums


def _lead(scores: Logits) -> float:
    """Return by how much the best score beats the next. `scores` is overwritten."""
    best = finite(scores[index := scores.argmax()])
    scores[index] = -np.inf
    return float(best - scores.max())


def noise_bits(seed: int, choice: int, position: int, count: int) -> bytes:
    """Return `count` uniform 32-bit integers. A hash costs less than setting up a generator."""
    return hashlib.shake_128(struct.pack("<QII", seed, position, choice)).digest(4 * count)


def top_k_ids(logits: Logits, k: int) -> Ids:
    """Return the ids of the `k` largest logits and of any that tie with them."""
    if k >= logits.size:
        return _all_ids(logits.size)
    # The k-th best of some groups' maxima bounds the k-th best logit from below, which spares the
    # partition nearly all of the vocabulary.
    groups = min(logits.size, max(8 * k, 1024))
    maxima = logits[: logits.size // groups * groups].reshape(-1, groups).max(axis=0)
    finite(maxima.max())
    maxima.partition(-k)
    (ids,) = (logits >= max(maxima[-k], _MIN_FINITE)).nonzero()
    if ids.size < k:  # The k-th best is masked, so all that are masked tie with it.
        return _all_ids(logits.size)
    shortlist = logits[ids]
    best: Ids = ids[shortlist >= np.partition(shortlist, -k)[-k]]
    return best


def _least_nucleus_weight(weights: Weights, top_p: float) -> float:
    total = float(weights.sum())
    # Weights below this cannot add up to the mass that is cut, so they need no ranking.
    negligible = min((1 - top_p) * total / weights.size, 1.0)
    mass = top_p * total
    rest = weights.compress(weights >= _USUAL_NUCLEUS_MARGIN * negligible)
    if float(rest.sum(dtype=np.float64)) < mass:
        rest = weights.compress(weights >= negligible)
    # As in quickselect, each round keeps the half in which the nucleus ends.
    while rest.size > _MAX_SERIAL_SUM:
        rest.partition(middle := rest.size // 2)
        if (upper_mass := float(rest[middle:].sum(dtype=np.float64))) >= mass:
            rest = rest[middle:]
        else:
            rest, mass = rest[:middle], mass - upper_mass
    ranked = np.sort(rest)[::-1]
    last = int(ranked.cumsum(dtype=np.float64).searchsorted(mass))
    return float(ranked[min(last, ranked.size - 1)])


def _as_ids(ids: Collection[int]) -> Ids:
    return np.fromiter(ids, np.intp, len(ids))


@cache
def _all_ids(vocab_size: int) -> Ids:
    return np.arange(vocab_size)


def finite(best_logit: np.float32) -> np.float32:
    if not math.isfinite(best_logit):
        raise JobFailed(f"the model gave a logit of {best_logit}")
    return best_logit
