"""Alternate Tokenwire and its peers on the same model, threads and sampling, and print a table."""

import argparse
import asyncio
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from statistics import median
from typing import TypeAlias

from tokenizers import Tokenizer

from benchmarks import contenders
from benchmarks.contenders import Contender
from benchmarks.workload import Score, story_prompts
from tokenwire_backends.host import usable_threads
from tools.artifacts import TEST_MODEL, gguf_model, hub_model
from tools.rigs import VLLM_VARIABLES, rig_python
from tools.workspace import CACHE, say

Field: TypeAlias = Sequence[AbstractAsyncContextManager[Contender]]


def llama_cpp_field(model: str, threads: int) -> Field:
    gguf = gguf_model("q8_0", model)
    return [
        contenders.tokenwire(gguf, "--threads", threads),
        contenders.llama_server(gguf, threads),
        # Its default is 4 slots. These give it our 16 in the same memory, in both its KV modes.
        contenders.llama_server(gguf, threads, "-np", "16", "-c", "8192"),
        contenders.llama_server(gguf, threads, "-np", "16", "-c", "8192", "-kvu"),
    ]


def transformers_field(model: str, threads: int) -> Field:
    folder = hub_model(model)
    return [
        contenders.tokenwire(folder, "--threads", threads, "--device", "cpu"),
        contenders.plain_generate(folder, threads),
    ]


def vllm_field(model: str, _: int) -> Field:
    """vLLM picks its own threads, the same for both."""
    folder, python = hub_model(model), rig_python("vllm")
    os.environ.update(VLLM_VARIABLES)
    ours = ("--backend=vllm", "--engine-arg=enforce_eager=true")
    return [
        contenders.tokenwire(folder, *ours, python=python),
        contenders.vllm_serve(folder, "--enforce-eager"),
    ]


def offloading_field(model: str, threads: int) -> Field:
    folder, flags = hub_model(model), ("--threads", threads, "--device=cpu")
    spilling = ("--max-memory=200MB", "--offload-folder", CACHE / "offload")
    return [
        contenders.tokenwire(folder, *flags),
        contenders.tokenwire(folder, *flags, *spilling, name="Tokenwire --max-memory 200MB"),
    ]


FIELDS: dict[str, Callable[[str, int], Field]] = {
    "llama-cpp": llama_cpp_field,
    "transformers": transformers_field,
    "vllm": vllm_field,
    "offloading": offloading_field,
}


async def compare(engine: str, options: argparse.Namespace) -> None:
    tokenizer = Tokenizer.from_file(str(hub_model(options.model) / "tokenizer.json"))

    def prompts(count: int, seed: int) -> list[list[int]]:
        return story_prompts(lambda text: tokenizer.encode(text).ids, count, seed)

    async with AsyncExitStack() as stack:
        field = [
            await stack.enter_async_context(contender)
            for contender in FIELDS[engine](options.model, options.threads)
        ]
        say(f"{engine}: {options.rounds} rounds (about a minute each on 2 cores)")
        for contender in field:
            await contender.run(prompts(2, seed=0))
        scores: defaultdict[tuple[int, str], list[Score]] = defaultdict(list)
        for round_number in range(options.rounds):
            # The order rotates, so that nobody always runs first or last.
            first = round_number % len(field)
            for streams in options.streams:
                batch = prompts(streams, seed=1000 * round_number + streams)
                for contender in (*field[first:], *field[:first]):
                    scores[streams, contender.name].append(await contender.run(batch))
        print(f"\n{engine}, {options.model}, {options.threads} threads\n")
        print_table(field, options.streams, scores)


def print_table(
    field: Sequence[Contender], levels: Sequence[int], scores: dict[tuple[int, str], list[Score]]
) -> None:
    """Medians over the rounds. A ratio is the median of the ratios within each round."""
    print("| streams | server | tokens/s | range | Tokenwire's ratio | first token, ms |")
    print("|---|---|---|---|---|---|")
    for streams in levels:
        ours = [score.tokens_per_second for score in scores[streams, field[0].name]]
        for contender in field:
            runs = scores[streams, contender.name]
            speeds = [score.tokens_per_second for score in runs]
            ratio = median(a / b for a, b in zip(ours, speeds, strict=True))
            first_token = median(score.first_token_seconds for score in runs) * 1000
            print(
                f"| {streams} | {contender.name} | {median(speeds):.1f} "
                f"| {min(speeds):.0f}-{max(speeds):.0f} "
                f"| {'' if contender is field[0] else f'{ratio:.2f}'} | {first_token:.0f} |"
            )
    print("\n| server | peak memory, MB |\n|---|---|")
    for contender in field:
        print(f"| {contender.name} | {contender.peak_bytes() / 1e6:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=list(FIELDS), default=list(FIELDS)[:2])
    parser.add_argument("--model", default=TEST_MODEL, help="a hub name")
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=usable_threads())
    options = parser.parse_args()
    for engine in options.engines:
        asyncio.run(compare(engine, options))


if __name__ == "__main__":
    main()
