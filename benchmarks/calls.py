"""What a contender is asked, and what a caller sees of its answer."""

import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

# llama-server's own defaults.
SAMPLED: Mapping[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
GREEDY: Mapping[str, Any] = {"temperature": 0}


@dataclass(frozen=True)
class Ask:
    """Without a `schema`, the answer has exactly `tokens` tokens."""

    prompt: Sequence[int]
    tokens: int
    sampling: Mapping[str, Any] = field(default_factory=lambda: SAMPLED)
    schema: Mapping[str, Any] | None = None


# Yields the new token ids of each message. A peer that does not tell them gives zeros.
Stream: TypeAlias = Callable[[Ask], AsyncIterator[Sequence[int]]]


@dataclass
class Answer:
    """`moments` are those of its messages, in seconds since the call."""

    ids: list[int] = field(default_factory=list)
    moments: list[float] = field(default_factory=list)

    async def read(self, stream: Stream, ask: Ask) -> "Answer":
        start = time.perf_counter()
        async for ids in stream(ask):
            if ids:
                self.ids += ids
                self.moments.append(time.perf_counter() - start)
        if (len(self.ids) == ask.tokens) == bool(ask.schema) or not self.ids:
            raise RuntimeError(
                f"an answer had {len(self.ids)} tokens, with a limit of {ask.tokens}"
            )
        return self
