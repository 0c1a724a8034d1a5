"""Speculative decoding: add the draft tokens that are expected to raise a step's throughput.

A draft token is verified against the token that is sampled in its place, so a wrong one costs time
and nothing else.
"""

from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from tokenwire_backends.runtime.costs import StepCosts
from tokenwire_backends.runtime.kv_cache import KvCacheManager
from tokenwire_backends.runtime.prompt_lookup import PromptLookup, SharedNgrams
from tokenwire_backends.runtime.runner import Scheduled
from tokenwire_backends.runtime.sequence import Sequence

# The limit is for a whole step, since each draft token needs a row of logits.
_MOST_DRAFT_TOKENS = 48
# Costs are measured on a short history and acceptance rates are estimates, so a draft token must
# beat the break-even point by this factor.
_MARGIN = 1.25
_GUESS_RATE = 0.95  # This is the assumed chance that a token of a grammar's guess is accepted.


class _Candidate(NamedTuple):
    chance: float  # This is the chance that it and all draft tokens before it are accepted.
    scheduled: Scheduled
    token: int


class Speculator:
    def __init__(self, cache: KvCacheManager, costs: StepCosts, *, share_ngrams: bool) -> None:
        self._cache, self._costs, self._share_ngrams = cache, costs, share_ngrams
        self._shared = SharedNgrams()
        self._lookups: dict[Sequence, PromptLookup] = {}

    def add_drafts(self, batch: list[Scheduled], batch_tokens: int) -> None:
        """Extend the segments of a decode batch, the likeliest draft tokens first."""
        if not all(scheduled.sequence.decoding for scheduled in batch):
            return
        tokens = sum(len(scheduled.segment.token_ids) for scheduled in batch)
        room = min(_MOST_DRAFT_TOKENS, batch_tokens - tokens)
        least = _MARGIN * self._costs.least_increase(tokens) * len(batch) / self._costs.of(tokens)
        if least >= 1:
            return
        guessed, looked_up = list[_Candidate](), list[_Candidate]()
        for scheduled in batch:
            sequence, rows = scheduled.sequence, scheduled.segment.logit_rows
            limit = rows * min(room, sequence.job.max_tokens - sequence.generated - 1)
            if own := _likely(scheduled, islice(_grammar_draft(sequence), limit), least):
                guessed += own
            else:
                looked_up += _likely(scheduled, self._lookup(sequence).draft(limit), least)
        # A grammar's draft ends where the next value begins. To cut it short would cost a step.
        guessed = _likeliest(guessed, room)
        looked_up = _likeliest(looked_up, room - len(guessed))
        expected = len(batch) + sum(each.chance for each in guessed)
        count = self._worthwhile([e.chance for e in looked_up], tokens + len(guessed), expected)
        for _, scheduled, token in guessed + looked_up[:count]:
            if not self._append(scheduled, token):
                return

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        if self._share_ngrams and sequence.generated:
            self._shared.add(sequence)

    def _worthwhile(self, chances: list[float], tokens: int, expected: float) -> int:
        """Return how many draft tokens pay, in a step of `tokens` that gives `expected`.

        On some kernels the first few tokens cost the most, so a run may pay where its start cannot.
        """
        taken, gain = 0, 0.0
        for count, chance in enumerate(chances, 1):
            gain += chance
            growth = self._costs.of(tokens + count) / self._costs.of(tokens + taken) - 1
            if gain > _MARGIN * growth * expected:
                taken, expected, gain = count, expected + gain, 0.0
        return taken

    def _lookup(self, sequence: Sequence) -> PromptLookup:
        if sequence not in self._lookups:
            self._lookups[sequence] = PromptLookup(sequence, self._shared)
        return self._lookups[sequence]

    def _append(self, scheduled: Scheduled, token: int) -> bool:
        segment = scheduled.segment
        if not self._cache.extend(scheduled.sequence, segment.start + len(segment.token_ids) + 1):
            return False
        segment.draft_tokens += 1
        segment.token_ids = [*segment.token_ids, token]
        segment.logit_rows += 1
        return True


def _grammar_draft(sequence: Sequence) -> Iterator[tuple[int, float]]:
    constraint, chance = sequence.job.constraint, 1.0
    for token, is_forced in constraint.draft() if constraint else ():
        if token in sequence.job.ending_ids:
            return
        chance *= 1 if is_forced else _GUESS_RATE
        yield token, chance


def _likely(
    scheduled: Scheduled, draft: Iterable[tuple[int, float]], least: float
) -> list[_Candidate]:
    candidates = (_Candidate(chance, scheduled, token) for token, chance in draft)
    return list(takewhile(lambda each: each.chance > least, candidates))


def _likeliest(candidates: list[_Candidate], count: int) -> list[_Candidate]:
    """A draft's chances never rise from token to token, so this keeps each draft in order."""
    return sorted(candidates, key=lambda each: -each.chance)[:count]
