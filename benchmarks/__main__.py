"""Alternate Tokenwire and its peers on the same model, threads and sampling, and print tables."""

import argparse
import asyncio
import os

from benchmarks import chart, client_start, contenders, own_cost, workloads
from benchmarks.rounds import HEADER, Field, compare
from benchmarks.workloads import ANSWER_TOKENS, PROMPT_TOKENS, Figures, Workload
from tokenwire_backends.loading.host import usable_threads
from tools.artifacts import TEST_MODEL, gguf_model, hub_model
from tools.rigs import VLLM_VARIABLES, rig_python
from tools.workspace import CACHE, ROOT, say

_LEVELS = [1, 4, 16]
_LARGER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# The peer's 4 slots would leave the long prompt waiting, so it is also given a fifth.
_FIFTH_SLOT = "-np 5 -kvu"
# Each with the flags that suit llama-server best there.
_WORKLOADS: dict[str, tuple[Workload, list[str]]] = {
    "plain": (workloads.plain(_LEVELS), ["-np 16 -c 8192"]),
    "prefix": (workloads.shared_prefix, ["-np 1", "-np 8 -kvu"]),
    "conversation": (workloads.conversation, ["-np 1"]),
    "extraction": (workloads.extraction, ["-np 1"]),
    "rewriting": (workloads.rewriting, ["--spec-type ngram-simple"]),
    "long-prompt": (workloads.long_prompt, [f"{_FIFTH_SLOT} -b 128"]),
}


async def llama_cpp(
    options: argparse.Namespace, model: str = TEST_MODEL, kind: str = "q8_0"
) -> None:
    gguf, threads, rows = gguf_model(kind, model), options.threads, []

    def bare_engine() -> Figures:
        speeds = contenders.bare_llama_cpp(gguf, threads, PROMPT_TOKENS, ANSWER_TOKENS, _LEVELS)
        return dict(zip(map(workloads.plain_name, _LEVELS), speeds, strict=True))

    print(HEADER)
    for name in options.workloads:
        workload, tuned = _WORKLOADS[name]
        peers = [
            "",
            *[_FIFTH_SLOT] * (name == "long-prompt"),
            *(() if options.defaults_only else tuned),
        ]
        field = [contenders.tokenwire(gguf, "--threads", threads)]
        field += [contenders.llama_server(gguf, threads, flags) for flags in peers]
        extras = name == "plain" and not options.defaults_only
        if extras:
            flags = ("--threads", threads, "--no-speculation")
            field.append(contenders.tokenwire(gguf, *flags, name="Tokenwire --no-speculation"))
        compared = await compare(
            field, workload, model, options.rounds, bare_engine if extras else None
        )
        shown = f"llama-server {_FIFTH_SLOT}" if name == "long-prompt" else "llama-server"
        rows += [row for row in compared if row.peer == shown]
    if model == TEST_MODEL and options.workloads == list(_WORKLOADS):
        title = f"Times better than llama-server: {gguf.stem}, {threads} threads"
        (ROOT / "docs/speed.svg").write_text(chart.draw(rows, title))


async def larger_llama_cpp(options: argparse.Namespace) -> None:
    await llama_cpp(options, _LARGER_MODEL, "q4_k_m")


async def transformers(options: argparse.Namespace) -> None:
    folder = hub_model()
    ours = contenders.tokenwire(folder, "--threads", options.threads, "--device=cpu")
    await _plain(
        [ours, contenders.transformers_serve(folder, TEST_MODEL, options.threads)], 16, options
    )


async def vllm(options: argparse.Namespace) -> None:
    """It picks its own threads, the same for both."""
    folder, command = hub_model(), (rig_python("vllm"), "-m", "tokenwire")
    os.environ.update(VLLM_VARIABLES)
    flags = ("--backend=vllm", "--engine-arg=enforce_eager=true")
    ours = contenders.tokenwire(folder, *flags, command=command)
    await _plain([ours, contenders.vllm_serve(folder, "--enforce-eager")], 16, options)


async def offloading(options: argparse.Namespace) -> None:
    arguments = (hub_model(), "--threads", options.threads, "--device=cpu")
    spilling = ("--max-memory=200MB", "--offload-folder", CACHE / "offload")
    other = contenders.tokenwire(*arguments, *spilling, name="Tokenwire --max-memory 200MB")
    await _plain([contenders.tokenwire(*arguments), other], 1, options)


async def _plain(field: Field, streams: int, options: argparse.Namespace) -> None:
    print(HEADER)
    await compare(field, workloads.plain([streams]), TEST_MODEL, options.rounds)


_PARTS = {
    "llama-cpp": llama_cpp,
    "own-cost": lambda options: own_cost.measure(options.rounds),
    "client-start": lambda _: client_start.measure(),
    "transformers": transformers,
    "llama-cpp-1.7b": larger_llama_cpp,
    "vllm": vllm,
    "offloading": offloading,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(_PARTS), default=list(_PARTS))
    parser.add_argument(
        "--workloads", nargs="+", choices=list(_WORKLOADS), default=list(_WORKLOADS)
    )
    parser.add_argument("--defaults-only", action="store_true", help="skip the tuned llama-server")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_threads())
    options = parser.parse_args()
    for part in options.parts:
        say(f"{part}: {options.rounds} rounds")
        asyncio.run(_PARTS[part](options))


if __name__ == "__main__":
    main()
