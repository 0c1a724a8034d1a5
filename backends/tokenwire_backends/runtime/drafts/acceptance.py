"""Learn how often a model's draft tokens are accepted."""

from bisect import bisect

# A guess is put in a class by its lead over the runner-up, in nats.
_LEADS = (0.25, 0.6, 1.2, 2.2, 4)
# These are the rates of a fair draft model. They count as `_PRIOR_WEIGHT` observations each.
_PRIOR_RATES = (0.35, 0.48, 0.62, 0.76, 0.88, 0.97)
_PRIOR_WEIGHT = 4
_MAX_WEIGHT = 200  # A rate follows about this many of the latest tokens.
FAIR_RATE = 0.7


class _Rate:
    def __init__(self, prior: float) -> None:
        self.value, self._weight = prior, _PRIOR_WEIGHT

    def add(self, accepted: bool) -> None:
        self._weight = min(self._weight + 1, _MAX_WEIGHT)
        self.value += (accepted - self.value) / self._weight


class Acceptance:
    """The chance that a guess is right, if the guesses before it are."""

    def __init__(self) -> None:
        self._overall, self._by_lead = _Rate(FAIR_RATE), list(map(_Rate, _PRIOR_RATES))

    @property
    def rate(self) -> float:
        """Return the chance of a guess that is yet to be made."""
        return self._overall.value

    def of(self, lead: float) -> float:
        return self._by_lead[bisect(_LEADS, lead)].value

    def add(self, lead: float, accepted: bool) -> None:
        self._overall.add(accepted)
        self._by_lead[bisect(_LEADS, lead)].add(accepted)
