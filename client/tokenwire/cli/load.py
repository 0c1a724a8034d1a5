"""Put a server under load, and sum up what its callers saw."""

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tokenwire import AsyncClient, TokenwireError

_PERCENTILES = (50, 90, 99, 100)


@dataclass
class Load:
    client: AsyncClient
    answered: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    first_error: TokenwireError | None = None
    first_token: list[float] = field(default_factory=list)
    between_tokens: list[float] = field(default_factory=list)
    whole_answer: list[float] = field(default_factory=list)

    async def closed_loop(self, requests: Iterable[dict[str, Any]], callers: int) -> None:
        pending = iter(requests)

        async def keep_calling() -> None:
            for request in pending:
                await self._call(request, time.perf_counter())

        await asyncio.gather(*(keep_calling() for _ in range(callers)))

    async def at_rate(self, requests: Iterable[dict[str, Any]], per_second: float) -> None:
        """Send the requests as Poisson arrivals.

        Times count from when a request was due, however late it was sent.
        """
        calls, due = [], time.perf_counter()
        for request in requests:
            await asyncio.sleep(due - time.perf_counter())
            calls.append(asyncio.create_task(self._call(request, due)))
            due += random.expovariate(per_second)
        await asyncio.gather(*calls)

    def summary(self, seconds: float) -> dict[str, Any]:
        return {
            "seconds": round(seconds, 3),
            "answered": self.answered,
            "failed": dict(self.failures),
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "output_tokens": self.output_tokens,
            "requests_per_second": round(self.answered / seconds, 2),
            "output_tokens_per_second": round(self.output_tokens / seconds, 1),
            "milliseconds": {
                name: percentiles(getattr(self, name))
                for name in ("first_token", "between_tokens", "whole_answer")
            },
        }

    async def _call(self, request: dict[str, Any], start: float) -> None:
        last, tokens = start, 0
        try:
            async for chunk in self.client.generate(**request):
                if gained := chunk.usage.completion_tokens - tokens:
                    now = time.perf_counter()
                    if tokens:  # Tokens that come together share their wait.
                        self.between_tokens += [(now - last) / gained] * gained
                    else:
                        self.first_token.append(now - start)
                    last, tokens = now, tokens + gained
        except TokenwireError as error:
            self.failures[error.reason or error.code.name] += 1
            self.first_error = self.first_error or error
            return
        self.whole_answer.append(time.perf_counter() - start)
        self.answered += 1
        self.prompt_tokens += chunk.usage.prompt_tokens
        self.cached_tokens += chunk.usage.cached_tokens
        self.output_tokens += tokens


def percentiles(seconds: list[float]) -> dict[str, float]:
    """Return the nearest-rank percentiles, in milliseconds."""
    ranked = sorted(seconds)
    return {
        "max" if p == 100 else f"p{p}": round(
            ranked[math.ceil(len(ranked) * p / 100) - 1] * 1000, 2
        )
        for p in (_PERCENTILES if ranked else ())
    }
