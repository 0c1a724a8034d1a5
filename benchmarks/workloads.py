"""Each workload takes a contender's stream and one round's texts, and gives its figures."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from itertools import pairwise
from statistics import median
from typing import TypeAlias

from benchmarks.calls import GREEDY, Answer, Ask, Stream
from benchmarks.texts import PERSON_SCHEMA, Texts

PROMPT_TOKENS, ANSWER_TOKENS = 32, 64

# By name. A name ends with its unit: more tokens/s are better, and fewer ms.
Figures: TypeAlias = dict[str, float]
Workload: TypeAlias = Callable[[Stream, Texts], Awaitable[Figures]]


def plain_name(streams: int) -> str:
    return f"plain text, {streams} at once, tokens/s"


def plain(levels: Iterable[int]) -> Workload:
    async def run(stream: Stream, texts: Texts) -> Figures:
        figures = {}
        for streams in levels:
            asks = [Ask(texts.story(PROMPT_TOKENS), ANSWER_TOKENS) for _ in range(streams)]
            figures[plain_name(streams)] = (
                streams * ANSWER_TOKENS / _end(await at_once(stream, asks))
            )
        return figures

    return run


async def shared_prefix(stream: Stream, texts: Texts) -> Figures:
    system = texts.turn("system", texts.story(600))

    def eight() -> list[Ask]:
        return [Ask(system + texts.question(texts.story(12)), 24) for _ in range(8)]

    cold, warm = await at_once(stream, eight()), await at_once(stream, eight())
    return {
        "8 requests, cold system prompt: all done, ms": _end(cold) * 1000,
        "the same, warm: first token, ms": median(answer.moments[0] for answer in warm) * 1000,
    }


async def conversation(stream: Stream, texts: Texts) -> Figures:
    history = []
    for role in ("user", "assistant") * 8:
        history += texts.turn(role, texts.story(24))
    for _ in range(2):
        history += texts.question(texts.story(24))
        answer = await Answer().read(stream, Ask(history, 24))
        history = history + answer.ids + texts.encode("<|im_end|>\n")
    return {"turn 10 of a conversation: first token, ms": answer.moments[0] * 1000}


async def extraction(stream: Stream, texts: Texts) -> Figures:
    asks = [Ask(texts.extraction(), 200, GREEDY, PERSON_SCHEMA) for _ in range(3)]
    seconds = [(await Answer().read(stream, ask)).moments[-1] for ask in asks]
    return {"extraction into a JSON schema, ms": sum(seconds) / len(seconds) * 1000}


async def rewriting(stream: Stream, texts: Texts) -> Figures:
    prompt, tokens = texts.rewrite()
    answer = await Answer().read(stream, Ask(prompt, tokens, GREEDY))
    return {"rewriting a function, tokens/s": tokens / answer.moments[-1]}


async def long_prompt(stream: Stream, texts: Texts) -> Figures:
    answers = [Answer() for _ in range(4)]
    asks = [Ask(texts.story(PROMPT_TOKENS), ANSWER_TOKENS) for _ in answers]
    running = asyncio.gather(*(a.read(stream, ask) for a, ask in zip(answers, asks, strict=True)))
    while not (running.done() or all(len(answer.ids) >= 8 for answer in answers)):
        await asyncio.sleep(0.01)
    long = await Answer().read(stream, Ask(texts.story(2000), 1))
    await running
    worst = max(later - sooner for a in answers for sooner, later in pairwise(a.moments))
    return {
        "4 streams beside a long prompt: worst gap, ms": worst * 1000,
        "that prompt's first token, ms": long.moments[0] * 1000,
    }


async def at_once(stream: Stream, asks: Iterable[Ask]) -> list[Answer]:
    return await asyncio.gather(*(Answer().read(stream, ask) for ask in asks))


def _end(answers: list[Answer]) -> float:
    return max(answer.moments[-1] for answer in answers)
