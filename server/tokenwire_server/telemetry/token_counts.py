"""The token counters, for each tenant."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, Metric

# A header can name any number of tenants, and each label costs the monitoring system a series.
MAX_TENANT_LABELS = 256
_OTHER_TENANTS = "(other)"


@dataclass(slots=True)
class TokenCounts:
    input: int = 0
    cached: int = 0
    output: int = 0


class TokenCounters:
    """Plain numbers that a scrape reads, since they change too often to take a lock each time."""

    def __init__(self) -> None:
        # Prometheus takes an empty label for none, so this is the series of anonymous callers.
        self._counts = {"": TokenCounts()}

    def of(self, tenant_name: str) -> TokenCounts:
        if counts := self._counts.get(tenant_name):
            return counts
        label = tenant_name if len(self._counts) <= MAX_TENANT_LABELS else _OTHER_TENANTS
        return self._counts.setdefault(label, TokenCounts())

    def collect(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily(
            "tokenwire_tokens", "Input and output tokens.", labels=["gen_ai_token_type", "tenant"]
        )
        cached = CounterMetricFamily(
            "tokenwire_cached_tokens", "Prompt tokens from the prefix cache.", labels=["tenant"]
        )
        for tenant, counts in self._counts.copy().items():
            tokens.add_metric(["input", tenant], counts.input)
            tokens.add_metric(["output", tenant], counts.output)
            cached.add_metric([tenant], counts.cached)
        yield from (tokens, cached)
