"""What a drafter is asked, and what it gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, takewhile

from tokenwire_backends.runtime.costs import StepCosts
from tokenwire_backends.runtime.runner import Scheduled
from tokenwire_backends.runtime.sequence import Sequence

# Costs are measured once and acceptance rates are estimates, so a draft token must beat the
# break-even point by this factor.
MARGIN = 1.25


@dataclass(slots=True)
class Draft:
    """A guess of one sequence's next tokens."""

    limit: int  # It may have this many.
    tokens: list[int] = field(default_factory=list)
    # Each is the chance that a token and all before it are accepted.
    chances: list[float] = field(default_factory=list)
    drafter: "Drafter | None" = None


class Prices:
    """What time is worth in one step. Time is counted in steps of one token, as in `StepCosts`."""

    def __init__(self, costs: StepCosts, batch: list[Scheduled], room: int) -> None:
        self._costs, self.room = costs, room  # All drafts together may have `room` tokens.
        self._tokens = sum(len(each.segment.token_ids) for each in batch)
        self._history = sum(each.segment.start for each in batch) / len(batch)
        self.step = self.with_drafts(0)  # The step takes this long with no draft.
        self.rate = len(batch) / self.step  # It then gives this many tokens for its time.
        # No draft token pays for its place in the step with a lower chance than this.
        self.min_chance = MARGIN * costs.least_increase(self._tokens, self._history) * self.rate

    def with_drafts(self, count: int) -> float:
        """Return how long the step takes with this many draft tokens."""
        return self._costs.of(self._tokens + count, self._history)


class Drafter(ABC):
    name: str  # This labels its metrics.
    # A step takes all the likely tokens of such a drafter, and no other drafter replaces them.
    is_trusted = False

    @abstractmethod
    def propose(self, drafts: Mapping[Sequence, Draft], prices: Prices) -> None:
        """Write over each draft that this drafter expects to do better.

        A draft is later cut to the tokens that the step verifies.
        """

    def observe(self, batch: list[Scheduled]) -> None:  # noqa: B027
        """Take note of a forward pass that has just run."""

    def forget(self, sequence: Sequence) -> None:  # noqa: B027
        """Drop what is kept for a sequence that has left."""


class FreeDrafter(Drafter):
    """A drafter whose guesses take no time worth counting. It fills the drafts that are empty."""

    @abstractmethod
    def guess(self, sequence: Sequence) -> Iterable[tuple[int, float]]:
        """Yield each token with the chance that it and all before it are accepted."""

    def propose(self, drafts: Mapping[Sequence, Draft], prices: Prices) -> None:
        for sequence, draft in drafts.items():
            guesses = () if draft.tokens else islice(self.guess(sequence), draft.limit)
            for token, chance in takewhile(lambda each: each[1] > prices.min_chance, guesses):
                draft.tokens.append(token)
                draft.chances.append(chance)
                draft.drafter = self


class GrammarDrafter(FreeDrafter):
    """The grammar's own guess at the tokens between two values."""

    name = "grammar"
    is_trusted = True  # Its draft ends where the next value begins, so a cut would cost a step.
    _RATE = 0.95  # This is the assumed chance that a token is accepted, unless it is forced.

    def guess(self, sequence: Sequence) -> Iterator[tuple[int, float]]:
        constraint, chance = sequence.job.constraint, 1.0
        for token, is_forced in constraint.draft() if constraint else ():
            if token in sequence.job.ending_ids:
                return
            chance *= 1 if is_forced else self._RATE
            yield token, chance
