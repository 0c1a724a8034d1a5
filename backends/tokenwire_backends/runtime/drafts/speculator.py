"""Add to a step the draft tokens that are expected to raise its throughput.

A draft token is verified against the token that is sampled in its place, so a wrong one costs time
and nothing else.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tokenwire_backends.interface import DraftCounts
from tokenwire_backends.runtime.costs import StepCosts
from tokenwire_backends.runtime.drafts.drafter import MARGIN, Draft, Drafter, Prices
from tokenwire_backends.runtime.kv_cache import KvCacheManager
from tokenwire_backends.runtime.runner import Runner, Scheduled
from tokenwire_backends.runtime.sequence import Sequence

# The limit is for a whole step, since each draft token needs a row of logits.
_MAX_DRAFT_TOKENS = 48


class _Candidate(NamedTuple):
    chance: float
    scheduled: Scheduled
    token: int


class Speculator:
    def __init__(self, runner: Runner, cache: KvCacheManager, costs: StepCosts) -> None:
        self._runner, self._cache, self._costs = runner, cache, costs
        self.drafters: list[Drafter] = []  # They are asked in this order.
        self._drafts: dict[Sequence, Draft] = {}
        self._accepted, self._rejected = Counter[str](), Counter[str]()

    def counts(self) -> dict[str, DraftCounts]:
        names = (drafter.name for drafter in self.drafters)
        return {name: DraftCounts(self._accepted[name], self._rejected[name]) for name in names}

    def add_drafts(self, batch: list[Scheduled]) -> None:
        """Extend the segments of a decode batch, the likeliest draft tokens first."""
        if not (self.drafters and all(scheduled.sequence.decoding for scheduled in batch)):
            return
        runner, tokens = self._runner, sum(len(each.segment.token_ids) for each in batch)
        room = min(runner.sizes.batch_tokens - tokens, runner.kv_store.max_draft_tokens)
        prices = Prices(self._costs, batch, min(room, _MAX_DRAFT_TOKENS))
        if prices.min_chance >= 1:
            return
        self._drafts = {each.sequence: Draft(_limit(each, prices.room)) for each in batch}
        for drafter in self.drafters:
            drafter.propose(self._drafts, prices)
        trusted = self._likeliest(batch, is_trusted=True)[: prices.room]
        others = self._likeliest(batch, is_trusted=False)[: prices.room - len(trusted)]
        expected = len(batch) + sum(each.chance for each in trusted)
        count = _worthwhile([each.chance for each in others], len(trusted), expected, prices)
        self._append(trusted + others[:count])
        for scheduled in batch:
            del self._drafts[scheduled.sequence].tokens[scheduled.segment.draft_tokens :]

    def observe(self, batch: list[Scheduled]) -> None:
        for drafter in self.drafters:
            drafter.observe(batch)

    def record(self, sequence: Sequence, accepted: int) -> None:
        draft = self._drafts[sequence]
        assert draft.drafter
        self._accepted[draft.drafter.name] += accepted
        self._rejected[draft.drafter.name] += len(draft.tokens) - accepted

    def forget(self, sequence: Sequence) -> None:
        self._drafts.pop(sequence, None)
        for drafter in self.drafters:
            drafter.forget(sequence)

    def _likeliest(self, batch: list[Scheduled], *, is_trusted: bool) -> list[_Candidate]:
        """A draft's chances never rise from token to token, so each draft stays in order."""
        candidates = (
            _Candidate(chance, scheduled, token)
            for scheduled, draft in zip(batch, self._drafts.values(), strict=True)
            if draft.drafter and draft.drafter.is_trusted == is_trusted
            for token, chance in zip(draft.tokens, draft.chances, strict=True)
        )
        return sorted(candidates, key=lambda each: -each.chance)

    def _append(self, candidates: Iterable[_Candidate]) -> None:
        for _, scheduled, token in candidates:
            segment = scheduled.segment
            length = segment.start + len(segment.token_ids) + 1
            if not self._cache.extend(scheduled.sequence, length):
                return
            segment.token_ids = [*segment.token_ids, token]
            segment.logit_rows += 1
            segment.draft_tokens += 1


def _limit(scheduled: Scheduled, room: int) -> int:
    sequence = scheduled.sequence
    left = sequence.job.max_tokens - sequence.generated - 1
    return min(room, left) if scheduled.segment.logit_rows else 0


def _worthwhile(chances: list[float], drafted: int, expected: float, prices: Prices) -> int:
    """Return how many more draft tokens pay, in a step that has `drafted` and gives `expected`.

    On some kernels the first few tokens cost the most, so a run may pay where its start cannot.
    """
    taken, gain = 0, 0.0
    for count, chance in enumerate(chances, 1):
        gain += chance
        growth = prices.with_drafts(drafted + count) / prices.with_drafts(drafted + taken) - 1
        if gain > MARGIN * growth * expected:
            taken, expected, gain = count, expected + gain, 0.0
    return taken
