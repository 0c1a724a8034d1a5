"""What every contender is asked to do, and how a run is scored."""

import asyncio
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

PROMPT_TOKENS = 32
ANSWER_TOKENS = 64
# llama-server's own defaults.
SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}

_PEOPLE = (
    "A sailor",
    "Two sisters",
    "The old judge",
    "My neighbour",
    "One young fox",
    "Her cousin",
)
_DEEDS = (
    "found a locked box",
    "lost a bet",
    "heard a strange bell",
    "met a stranger",
    "got a letter",
)
_PLACES = ("the harbour", "a night train", "the last orchard", "a frozen lake", "the city archive")


@dataclass(frozen=True)
class Score:
    tokens_per_second: float  # Of all streams together, prefill included.
    first_token_seconds: float  # The median over the streams.


def story_prompts(encode: Callable[[str], list[int]], count: int, seed: int) -> list[list[int]]:
    """Openings that differ from their first tokens on, so that no cache has a prefix to share."""
    choose = random.Random(seed)

    def sentence() -> str:
        return f"{choose.choice(_PEOPLE)} {choose.choice(_DEEDS)} near {choose.choice(_PLACES)}."

    texts = (
        f"{choose.randrange(10**4, 10**5)}. " + " ".join(sentence() for _ in range(6))
        for _ in range(count)
    )
    return [encode(text)[:PROMPT_TOKENS] for text in texts]


async def score_streams(streams: Sequence[AsyncIterator[int]]) -> Score:
    """Read all streams at once. Each yields the number of tokens in each of its messages."""
    start = time.perf_counter()

    async def read(stream: AsyncIterator[int]) -> float:
        tokens = await anext(stream)
        first_token = time.perf_counter() - start
        tokens += sum([count async for count in stream])
        if tokens != ANSWER_TOKENS:
            raise RuntimeError(f"a stream gave {tokens} tokens instead of {ANSWER_TOKENS}")
        return first_token

    first_tokens = await asyncio.gather(*map(read, streams))
    elapsed = time.perf_counter() - start
    return Score(len(streams) * ANSWER_TOKENS / elapsed, statistics.median(first_tokens))
