"""The `tokenwire bench` command."""

import asyncio
import json
import random
import sys
import time
from typing import Any

import click

from tokenwire import AsyncClient
from tokenwire.cli import output
from tokenwire.cli.connection import Connection, connection_options
from tokenwire.cli.load import Load

_COUNT = click.IntRange(1)
# Each word is one token in most vocabularies.
_WORDS = (
    "time year people way day man thing life child world school state family group country hand "
    "part place case week company system program question work number night point home water room"
)


@click.command(context_settings={"show_default": True})
@connection_options
@click.option("--requests", default=32, type=_COUNT, help="How many to send.")
@click.option(
    "--concurrency", type=_COUNT, help="Callers that each wait for an answer.  [default: 4]"
)
@click.option("--rate", type=click.FloatRange(0, min_open=True), help="Requests a second, instead.")
@click.option("--prompt-words", default=32, type=_COUNT, help="Random words in each prompt.")
@click.option("--prefix", default="", metavar="TEXT", help="What each prompt starts with.")
@click.option("--max-tokens", default=64, type=_COUNT, help="The length of each answer.")
@click.option("--timeout", default=300.0, metavar="SECONDS", help="A deadline for each request.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def bench(connection: Connection, as_json: bool, **options: Any) -> None:
    """Load a server, and print its throughput and latencies. Exits with 1 if a request failed."""
    if options["concurrency"] and options["rate"]:
        raise click.UsageError("give --concurrency or --rate, not both")
    with connection.one_line_errors():
        summary = asyncio.run(_run(connection, **options))
    output.write((json.dumps(summary, indent=2) if as_json else _table(summary)) + "\n")
    sys.exit(bool(summary["failed"]))


async def _run(
    connection: Connection,
    requests: int,
    concurrency: int | None,
    rate: float | None,
    prompt_words: int,
    prefix: str,
    **options: Any,
) -> dict[str, Any]:
    async with AsyncClient(connection.target, **connection.arguments()) as client:
        model = await client.get_model(timeout=options["timeout"])
        options["suppress_eos"] = "suppress_eos" in model.capabilities or None
        # The prompts are not seeded, or a second run would find them in the prefix cache.
        prompts = (
            " ".join(random.choices(_WORDS.split(), k=prompt_words)) for _ in range(requests)
        )
        calls = ({"prompt": prefix + prompt, **options} for prompt in prompts)
        load, start = Load(client), time.perf_counter()
        await (load.at_rate(calls, rate) if rate else load.closed_loop(calls, concurrency or 4))
        if load.first_error and not load.answered:
            raise load.first_error
        return {"model": model.model, **load.summary(time.perf_counter() - start)}


def _table(summary: dict[str, Any]) -> str:
    times = summary["milliseconds"]
    lines = [
        f"{name.replace('_', ' '):26}{value or 0}"
        for name, value in summary.items()
        if value is not times
    ]
    lines += ["", f"{'milliseconds':16}" + "".join(f"{name:>10}" for name in times["whole_answer"])]
    for name, row in times.items():
        lines.append(f"{name.replace('_', ' '):16}" + "".join(f"{ms:10.1f}" for ms in row.values()))
    return "\n".join(lines)
