"""Draft with a model, one pass for each token, for as long as the next pass is expected to pay."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tokenwire_backends.errors import EngineDead, JobFailed, first_line
from tokenwire_backends.runtime.costs import StepCosts
from tokenwire_backends.runtime.drafts.acceptance import FAIR_RATE, Acceptance
from tokenwire_backends.runtime.drafts.drafter import Draft, Drafter, Prices
from tokenwire_backends.runtime.drafts.readers import Reader
from tokenwire_backends.runtime.runner import Scheduled
from tokenwire_backends.runtime.sampler import Logits, Sampler
from tokenwire_backends.runtime.sequence import Sequence

log = logging.getLogger(__name__)

# The drafter may spend the time that it has saved, and this share of all steps besides. So even a
# useless model costs no more than that, and is still tried now and then.
_ALLOWANCE = 0.01
_MAX_CREDIT = 16  # It can save up this many steps, beyond what it takes to read a prompt.
# Reading a prompt must be followed by this many tokens for each step's time that it takes.
_MIN_TOKENS_PER_READING_COST = 3
_SPEEDUP_WEIGHT = 0.02  # Each step counts this much in the running mean.


@dataclass(slots=True)
class _Guesses:
    """What the model has guessed of one sequence in one step."""

    sequence: Sequence
    draft: Draft
    start: int  # The sequence had this many ids.
    tokens: list[int] = field(default_factory=list)
    leads: list[float] = field(default_factory=list)
    chance: float = 1.0


class ModelDrafter(Drafter):
    def __init__(
        self, reader: Reader, costs: StepCosts, target: StepCosts, vocab_size: int
    ) -> None:
        """`costs` are those of the reader's model, and `target` those of the one that serves."""
        self.name, self._reader, self._vocab_size = reader.name, reader, vocab_size
        self._costs, self.step_cost = costs, costs.seconds / target.seconds
        self._acceptance, self._samplers = Acceptance(), dict[Sequence, Sampler]()
        self._credit = self._max_credit = _MAX_CREDIT + self._cost(reader.max_backlog)
        self._speedup = 1.0  # Time is worth this much more than it would be with no drafts.
        self._guessed: dict[Sequence, _Guesses] = {}
        self._prices: Prices | None = None
        self._is_broken = False

    def propose(self, drafts: Mapping[Sequence, Draft], prices: Prices) -> None:
        if self._is_broken:
            return
        try:
            self._settle()
            self._credit = min(self._credit + _ALLOWANCE * prices.step, self._max_credit)
            self._prices, self._guessed = prices, self._choose(drafts, prices)
            self._draft(list(self._guessed.values()), prices)
        except EngineDead:
            raise
        except Exception as error:
            self._is_broken = True
            log.warning("the %s drafter failed, and is now off: %s", self.name, first_line(error))

    def observe(self, batch: list[Scheduled]) -> None:
        self._reader.observe(batch)

    def forget(self, sequence: Sequence) -> None:
        self._samplers.pop(sequence, None)
        self._reader.forget(sequence)

    def _cost(self, tokens: int) -> float:
        return self._costs.of(tokens) * self.step_cost

    def _settle(self) -> None:
        """Compare the last guesses with the tokens that came, and learn from that."""
        if not (self._guessed and self._prices):
            return
        verified = accepted = 0
        for sequence, guesses in self._guessed.items():
            right, actual = 0, sequence.ids[guesses.start :]
            for guess, lead, token in zip(guesses.tokens, guesses.leads, actual, strict=False):
                self._acceptance.add(lead, guess == token)
                if guess != token:
                    break
                right += 1
            self._reader.settle(sequence, right)
            if guesses.draft.drafter is self:
                verified += len(guesses.draft.tokens)
                accepted += min(right, len(guesses.draft.tokens))
        prices, self._guessed = self._prices, {}
        self._credit += accepted / prices.rate - (prices.with_drafts(verified) - prices.step)

    def _choose(self, drafts: Mapping[Sequence, Draft], prices: Prices) -> dict[Sequence, _Guesses]:
        """Return the sequences that are worth a first pass."""
        rate = self._acceptance.rate
        # With credit to spare, a model that has done badly gets another try.
        hope = max(rate, FAIR_RATE) if self._credit == self._max_credit else rate
        wanting = [
            sequence
            for sequence, draft in drafts.items()
            if self._reader.follow(sequence) and draft.limit and _can_beat(draft, rate)
        ][: min(prices.room, self._reader.max_draft_tokens)]
        if not (wanting and self._pays(len(wanting), hope * len(wanting), 0, prices, 1)):
            return {}
        chosen, credit = {}, self._credit
        for sequence in wanting:
            cost = self._cost(self._reader.backlog(sequence))
            left = sequence.job.max_tokens - sequence.generated
            if cost <= min(credit, left / _MIN_TOKENS_PER_READING_COST):
                chosen[sequence] = _Guesses(sequence, drafts[sequence], len(sequence.ids))
                credit -= cost
        return chosen

    def _draft(self, going: list[_Guesses], prices: Prices) -> None:
        if not going:
            return
        sequences = [each.sequence for each in going]
        spent = self._cost(sum(map(self._reader.backlog, sequences)))
        reading, rows = spent - self._cost(len(going)), self._reader.read_backlogs(sequences)
        room, drafted, expected = min(prices.room, self._reader.max_draft_tokens), 0, 0.0
        while True:
            going = [each for each, row in zip(going, rows, strict=True) if self._guess(each, row)]
            drafted, expected = drafted + len(going), expected + sum(e.chance for e in going)
            rate = self._acceptance.rate
            going = [
                each
                for each in going
                if len(each.tokens) < each.draft.limit and each.chance * rate > prices.min_chance
            ][: room - drafted]
            gain = rate * sum(each.chance for each in going)
            if not (going and self._pays(len(going), gain, drafted, prices, self._speedup)):
                break
            spent += self._cost(len(going))
            rows = self._reader.read_guesses({each.sequence: each.tokens[-1] for each in going})
        self._credit -= spent
        time = prices.with_drafts(drafted) + spent - reading
        speedup = (prices.step + expected / prices.rate) / time
        self._speedup += _SPEEDUP_WEIGHT * (max(speedup, 1) - self._speedup)

    def _pays(self, count: int, gain: float, drafted: int, prices: Prices, speedup: float) -> bool:
        """Tell whether one more token for `count` sequences is worth its pass and its check."""
        time = self._cost(count) + prices.with_drafts(drafted + count) - prices.with_drafts(drafted)
        return gain > time * prices.rate * speedup

    def _guess(self, guesses: _Guesses, logits: Logits) -> bool:
        """Add the next token to a draft, and tell whether it could be added."""
        sequence, draft = guesses.sequence, guesses.draft
        if (missing := self._vocab_size - len(logits)) > 0:
            logits = np.pad(logits, (0, missing), constant_values=-np.inf)
        try:
            token, lead = self._sampler(sequence).guess(logits[: self._vocab_size], guesses.tokens)
        except JobFailed:  # If the fault is the job's own, its step will report it.
            return False
        if token in sequence.job.ending_ids:
            return False
        if not guesses.tokens:
            draft.tokens, draft.chances, draft.drafter = [], [], self
        guesses.chance *= self._acceptance.of(lead)
        guesses.tokens.append(token)
        guesses.leads.append(lead)
        draft.tokens.append(token)
        draft.chances.append(guesses.chance)
        return True

    def _sampler(self, sequence: Sequence) -> Sampler:
        if sequence not in self._samplers:
            self._samplers[sequence] = Sampler(sequence.job, self._vocab_size)
        sampler = self._samplers[sequence]
        sampler.catch_up(sequence.ids, sequence.answer_start)
        return sampler


def _can_beat(draft: Draft, rate: float) -> bool:
    return not draft.drafter or (not draft.drafter.is_trusted and draft.chances[0] < rate)
