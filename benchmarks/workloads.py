"""Each workload takes a server and one round's texts, and gives its figures."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import median

from benchmarks.calls import GREEDY, Request, Response, at_once
from benchmarks.servers import Server
from benchmarks.texts import PERSON_SCHEMA, Texts

_PROMPT_TOKENS, _ANSWER_TOKENS = 32, 64
_PREFILL_TOKENS, _SYSTEM_TOKENS, _LONG_TOKENS = 1000, 600, 2000


@dataclass(frozen=True)
class Figure:
    label: str
    unit: str

    def __str__(self) -> str:
        return f"{self.label}, {self.unit}"

    def speed(self, value: float) -> float:
        """Convert a value to a scale on which higher is better."""
        return 1 / value if self.unit == "ms" else value

    def speedups(self, ours: Sequence[float], baseline: Sequence[float]) -> list[float]:
        """Return each round's ratio, which is above 1 where Tokenwire did better."""
        return [self.speed(a) / self.speed(b) for a, b in zip(ours, baseline, strict=True)]


@dataclass(frozen=True)
class Work:
    """A workload's steps, as (tokens, rows of logits), and the tokens that it counts."""

    steps: Sequence[tuple[int, int]]
    counted_tokens: int


@dataclass(frozen=True)
class Workload:
    """A workload, whose `run` returns one value for each figure.

    `work` is known where no token can be skipped.
    """

    run: Callable[[Server, Texts], Awaitable[list[float]]]
    figures: Sequence[Figure]
    work: Work | None = None


def plain(streams: int) -> Workload:
    label = f"plain text, {streams} stream{'s' * (streams > 1)}"
    steps = [(streams * _PROMPT_TOKENS, streams), *[(streams, streams)] * (_ANSWER_TOKENS - 1)]
    work = Work(steps, streams * _ANSWER_TOKENS)
    return Workload(partial(_plain, streams), [Figure(label, "tokens/s")], work)


async def _plain(streams: int, server: Server, texts: Texts) -> list[float]:
    responses = await at_once(server.stream, stories(streams, texts))
    return [streams * _ANSWER_TOKENS / _end(responses)]


async def _prefill(server: Server, texts: Texts) -> list[float]:
    responses = await at_once(server.stream, [Request(texts.story(_PREFILL_TOKENS), 1)])
    return [_PREFILL_TOKENS / _end(responses)]


async def _extraction(server: Server, texts: Texts) -> list[float]:
    requests = [Request(texts.extraction(), 200, GREEDY, PERSON_SCHEMA) for _ in range(3)]
    seconds = [_end(await at_once(server.stream, [request])) for request in requests]
    return [sum(seconds) / len(seconds) * 1000]


async def _cold_prefix(server: Server, texts: Texts) -> list[float]:
    system = texts.turn("system", texts.story(_SYSTEM_TOKENS))
    return [_end(await at_once(server.stream, _questions(system, texts))) * 1000]


async def _warm_prefix(server: Server, texts: Texts) -> list[float]:
    system = texts.turn("system", texts.story(_SYSTEM_TOKENS))
    # The warm-up is a whole burst, since each slot of llama-server has its own prefix cache.
    await at_once(server.stream, [replace(each, tokens=2) for each in _questions(system, texts)])
    responses = await at_once(server.stream, _questions(system, texts))
    return [median(response.arrivals[0] for response in responses) * 1000]


async def _rewriting(server: Server, texts: Texts) -> list[float]:
    prompt, tokens = texts.rewrite()
    return [tokens / _end(await at_once(server.stream, [Request(prompt, tokens, GREEDY)]))]


async def _conversation(server: Server, texts: Texts) -> list[float]:
    history = []
    for role in ("user", "assistant") * 8:
        history += texts.turn(role, texts.story(24))
    for _ in range(2):
        history += texts.question(texts.story(24))
        response = await Response().read(server.stream, Request(history, 24))
        history = history + response.ids + texts.encode("<|im_end|>\n")
    return [response.arrivals[0] * 1000]


async def _long_prompt(server: Server, texts: Texts) -> list[float]:
    responses = [Response() for _ in range(4)]
    pairs = zip(responses, stories(4, texts), strict=True)
    running = asyncio.gather(*(each.read(server.stream, request) for each, request in pairs))
    while not (running.done() or all(len(each.ids) >= 8 for each in responses)):
        await asyncio.sleep(0.01)
    long = await Response().read(server.stream, Request(texts.story(_LONG_TOKENS), 1))
    await running
    worst = max(later - sooner for each in responses for sooner, later in pairwise(each.arrivals))
    return [worst * 1000, long.arrivals[0] * 1000]


def stories(count: int, texts: Texts) -> list[Request]:
    prompts = [texts.story(_PROMPT_TOKENS) for _ in range(count)]
    return [Request(prompt, _ANSWER_TOKENS, salt=_salt(prompt)) for prompt in prompts]


def _questions(system: list[int], texts: Texts) -> list[Request]:
    prompts = [system + texts.question(texts.story(12)) for _ in range(8)]
    return [Request(prompt, 24, salt=_salt(system)) for prompt in prompts]


def _salt(story: list[int]) -> str:
    """Return a cache salt for one story.

    All stories come from a few phrases, so one's answer would give draft tokens for another's.
    """
    return str(hash(tuple(story)))


def _end(responses: list[Response]) -> float:
    return max(response.arrivals[-1] for response in responses)


WORKLOADS = {
    "plain-1": plain(1),
    "plain-4": plain(4),
    "plain-16": plain(16),
    "plain-64": plain(64),
    "prefill": Workload(
        _prefill,
        [Figure(f"prefill of {_PREFILL_TOKENS:,} tokens", "tokens/s")],
        Work([(_PREFILL_TOKENS, 1)], _PREFILL_TOKENS),
    ),
    "extraction": Workload(_extraction, [Figure("JSON extraction", "ms")]),
    "cold-prefix": Workload(_cold_prefix, [Figure("8 requests on a cold shared prompt", "ms")]),
    "rewriting": Workload(_rewriting, [Figure("rewriting a function", "tokens/s")]),
    "warm-prefix": Workload(_warm_prefix, [Figure("first token on a warm shared prompt", "ms")]),
    "conversation": Workload(_conversation, [Figure("first token of a chat's turn 10", "ms")]),
    "long-prompt": Workload(
        _long_prompt,
        [
            Figure("worst gap beside a long prompt", "ms"),
            Figure("first token of that long prompt", "ms"),
        ],
    ),
}
# The comparison with llama-server runs these. Only vLLM has 64 slots on a CPU.
USUAL_WORKLOADS = [name for name in WORKLOADS if name != "plain-64"]
# These take long and say little about the model's size, so only the smaller model runs them.
LATENCY_WORKLOADS = ("warm-prefix", "conversation", "long-prompt")
