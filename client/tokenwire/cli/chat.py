"""The `tokenwire chat` command."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import click

from tokenwire import Client, Message, TokenwireError
from tokenwire.cli import shared
from tokenwire.cli.connection import Connection, connection_options


@click.command()
@connection_options
@shared.system_option
@shared.answer_options
def chat(connection: Connection, system: str | None, **options: Any) -> None:
    """Hold a conversation.

    Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit ends it. When the
    context is full, the oldest turns are left out.
    """
    history = shared.system_messages(system)
    failed = False
    with connection.open() as client:
        model = client.get_model(timeout=options["timeout"])
        options["truncation"] = "keep_end" if "token_counts" in model.capabilities else None
        click.echo(f"Talking to {model.model}. Ctrl-C stops an answer; Ctrl-D exits.", err=True)
        for line in _lines():
            if line == "/clear":
                history = shared.system_messages(system)
                continue
            question: Message = {"role": "user", "content": line}
            try:
                answer = _answer(client, [*history, question], options)
            except TokenwireError as error:
                click.echo(f"Error: {connection.explain(error)}", err=True)
                failed = True
            else:
                if answer:
                    history += [question, {"role": "assistant", "content": answer}]
    # A script that pipes its questions in must be able to tell that one went unanswered.
    sys.exit(failed and not sys.stdin.isatty())


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` editing and history)
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except KeyboardInterrupt:
            click.echo("\n(Ctrl-D exits)", err=True)
            continue
        except EOFError:
            line = "/exit"
            shared.write("\n" if interactive else "")
        if line == "/exit":
            return
        if line:
            yield line


def _answer(client: Client, messages: list[Message], options: dict[str, Any]) -> str:
    """Print an answer, and return as much of it as was printed."""
    parts = []
    stream = client.generate(messages=messages, **options)
    try:
        with closing(stream):
            for chunk in stream:
                parts.append(chunk.text)
                shared.write_chunk(chunk)
    except KeyboardInterrupt:
        shared.write("\n")
    else:
        shared.write("\n")
        shared.warn_if_cut_short(chunk)
    return "".join(parts)
