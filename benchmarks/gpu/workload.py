"""The model's shape, the requests that every server gets, and the figures of a round."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any, Self, TypeAlias

from benchmarks.calls import GREEDY, Request, Response
from tokenwire.cli.load import percentiles
from tools.workspace import say

STREAMS = (1, 16, 128)


@dataclass(frozen=True)
class Workload:
    name: str
    device: str
    config: Mapping[str, Any]  # These are the arguments of `LlamaConfig`.
    prompt_tokens: int
    output_tokens: int
    rounds: int  # The best one counts, so the first may compile kernels and capture graphs.

    def requests(
        self, streams: int, number: int, sampling: Mapping[str, Any] = GREEDY
    ) -> list[Request]:
        """Draw a round's prompts, which are the same for each server and share no prefix."""
        draws, vocabulary = random.Random(f"{streams} {number}"), range(self.config["vocab_size"])
        return [
            Request(draws.choices(vocabulary, k=self.prompt_tokens), self.output_tokens, sampling)
            for _ in range(streams)
        ]


LLAMA_3_8B = Workload(
    name="Llama-3-8B's shape",
    device="cuda",
    config={
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    },
    prompt_tokens=128,
    output_tokens=128,
    rounds=4,
)
REHEARSAL = Workload(
    name="a tiny shape",
    device="cpu",
    config={
        "vocab_size": 1024,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 256,
    },
    prompt_tokens=8,
    output_tokens=8,
    rounds=2,
)


@dataclass(frozen=True)
class Figures:
    tokens_per_second: float
    first_token_ms: float  # This is the median over the streams.
    between_tokens_ms: float  # This is the median of the streams' means.
    p99_gap_ms: float  # A gap is the time between two messages of a stream.

    @classmethod
    def of(cls, responses: Sequence[Response], seconds: float) -> Self:
        gaps = [b - a for each in responses for a, b in pairwise(each.arrivals)]
        means = [(each.arrivals[-1] - each.arrivals[0]) / (len(each.ids) - 1) for each in responses]
        return cls(
            sum(len(each.ids) for each in responses) / seconds,
            1000 * median(each.arrivals[0] for each in responses),
            1000 * median(means),
            percentiles(gaps).get("p99", 0),
        )


# For the name of each server, this holds its figures at each number of streams.
Results: TypeAlias = dict[str, dict[int, Figures]]


def best_round(name: str, streams: int, rounds: Iterable[Figures]) -> Figures:
    """Pick the fastest round, and log it so that an interrupted run still tells something."""
    best = max(rounds, key=lambda figures: figures.tokens_per_second)
    say(f"{name}, {streams} at once: {best.tokens_per_second:,.0f} tokens a second")
    return best
