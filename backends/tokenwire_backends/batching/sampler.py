"""Choose a job's next token from its logits.

The randomness of a draw is a function of (seed, position), not the state of a running generator,
so an answer does not depend on its neighbours or on how its steps were scheduled.
"""

from collections.abc import Collection
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenwire_backends.batching.runner import Logits
from tokenwire_backends.interface import Job, Sampling

Ids: TypeAlias = NDArray[np.intp]
Weights: TypeAlias = NDArray[np.float32]

_BLOCK = 256


class Sampler:
    """One job's sampling state: what its bias, masks and penalties do to the next logits."""

    def __init__(self, job: Job, vocab_size: int) -> None:
        self._job = job
        self._sampling = sampling = job.sampling
        self._position = 0
        self._bias_ids = _as_ids(sampling.logit_bias)
        self._bias = np.fromiter(sampling.logit_bias.values(), np.float32)
        self._banned = _as_ids(job.banned_ids)
        self._banned_early = _as_ids(job.banned_ids | job.ending_ids)
        # The penalties are dense, so that a token's cost does not grow with the answer.
        self._repetition: Weights | None = None
        if sampling.repetition_penalty != 1:
            self._repetition = np.ones(vocab_size, np.float32)
            self._repetition[_as_ids(job.prompt_ids)] = sampling.repetition_penalty
        self._deductions: Weights | None = None
        if sampling.frequency_penalty or sampling.presence_penalty:
            self._deductions = np.zeros(vocab_size, np.float32)
        self._answered: set[int] = set()

    def sample(self, logits: Logits) -> int:
        """Choose and accept the next token. `logits` is overwritten."""
        self.adjust(logits)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise FloatingPointError(f"the model gave a logit of {logits[token]}")
        if self._sampling.temperature:
            ids, weights = candidates(logits, self._sampling)
            token = draw(ids, weights, self._sampling.seed, self._position)
        self.accept(token)
        return token

    def adjust(self, logits: Logits) -> None:
        """Apply bias, masks and penalties in place."""
        if self._bias.size:
            logits[self._bias_ids] += self._bias
        early = self._position < self._job.min_tokens
        logits[self._banned_early if early else self._banned] = -np.inf
        if self._repetition is not None:
            # Divides a positive logit and multiplies a negative one.
            pick = np.minimum if self._sampling.repetition_penalty > 1 else np.maximum
            pick(logits / self._repetition, logits * self._repetition, out=logits)
        if self._deductions is not None:
            logits -= self._deductions

    def accept(self, token: int) -> None:
        """Count `token` as the next one of the answer."""
        self._position += 1
        if self._repetition is not None:
            self._repetition[token] = self._sampling.repetition_penalty
        if self._deductions is not None:
            self._deductions[token] += self._sampling.frequency_penalty
            if token not in self._answered:
                self._answered.add(token)
                self._deductions[token] += self._sampling.presence_penalty


def candidates(logits: Logits, sampling: Sampling) -> tuple[Ids, Weights]:
    """The tokens left by top-k, top-p and min-p, by rising id, with unnormalised probabilities."""
    if 0 < sampling.top_k < logits.size:
        ids = _top_k(logits, sampling.top_k)
        logits = logits[ids]
    else:
        ids = np.arange(logits.size)
    weights = np.exp((logits - logits.max()) / np.float32(sampling.temperature))
    # The best token weighs 1, so each filter comes down to a least weight.
    least = sampling.min_p
    if sampling.top_p < 1:
        least = max(least, _least_nucleus_weight(weights, sampling.top_p))
    if not least:
        return ids, weights
    kept = np.flatnonzero(weights >= least)
    return ids[kept], weights[kept]


def draw(ids: Ids, weights: Weights, seed: int, position: int) -> int:
    """Pick one of `ids` with a chance proportional to its weight.

    Each contestant's weight is divided by its own exponential noise and the largest wins. Unlike a
    walk along cumulative sums, that result rarely changes when rounding nudges the weights. A race
    among blocks of ids, then one inside the winner, needs far less noise than one among all ids.
    """
    blocks = ids // _BLOCK
    block_weights = np.bincount(blocks, weights)
    source = np.random.Generator(np.random.Philox(key=seed, counter=position << 64))
    noise = source.standard_exponential(_BLOCK + block_weights.size)
    block = (block_weights / noise[_BLOCK:]).argmax()
    inside = slice(*blocks.searchsorted((block, block + 1)))
    return int(ids[inside][(weights[inside] / noise[ids[inside] % _BLOCK]).argmax()])


def _top_k(logits: Logits, k: int) -> Ids:
    """The ids of the `k` largest logits and of any that tie with them."""
    # The k-th best of some groups' maxima bounds the k-th best logit from below, which spares the
    # partition nearly all of the vocabulary.
    groups = min(logits.size, max(8 * k, 1024))
    maxima = logits[: logits.size // groups * groups].reshape(-1, groups).max(axis=0)
    ids = np.flatnonzero(logits >= np.partition(maxima, -k)[-k])
    shortlist = logits[ids]
    best: Ids = ids[shortlist >= np.partition(shortlist, -k)[-k]]
    return best


def _least_nucleus_weight(weights: Weights, top_p: float) -> float:
    total = float(weights.sum())
    # Weights below this cannot add up to the mass that is cut, so they need no sorting.
    negligible = min((1 - top_p) * total / weights.size, 1.0)
    ranked = np.sort(weights[weights >= negligible])[::-1]
    last = int(ranked.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return float(ranked[min(last, ranked.size - 1)])


def _as_ids(ids: Collection[int]) -> Ids:
    return np.fromiter(ids, np.intp, len(ids))
