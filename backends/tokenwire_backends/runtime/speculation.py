"""Speculative decoding: add the draft tokens that are expected to raise a step's throughput.

A draft token is verified against the token that is sampled in its place, so a wrong one costs time
and nothing else.
"""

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
        candidates = []
        for scheduled in batch:
            sequence = scheduled.sequence
            limit = min(room, sequence.job.max_tokens - sequence.generated - 1)
            for token, chance in self._lookup(sequence).draft(limit * scheduled.segment.logit_rows):
                if chance <= least:
                    break
                candidates.append((chance, scheduled, token))
        # A draft's chances fall from token to token, so this keeps each draft in order.
        candidates.sort(key=lambda candidate: -candidate[0])
        chances = [chance for chance, *_ in candidates[:room]]
        for _, scheduled, token in candidates[: self._worthwhile(chances, tokens, len(batch))]:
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
        scheduled.draft = [*scheduled.draft, token]
        segment.token_ids = [*segment.token_ids, token]
        segment.logit_rows += 1
        return True
