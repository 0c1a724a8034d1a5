"""`tokenwire generate`."""

from typing import Any

import click

from tokenwire.cli import shared
from tokenwire.cli.connection import Connection, connection_options


@click.command()
@connection_options
@shared.prompt_options
@shared.answer_options
@shared.switch("--suppress-eos", "Do not let the model end its turn.")
@shared.switch("--echo", "Print the prompt before the answer.")
@shared.switch("--keep-special-tokens", "Spell out special tokens.")
@click.option("--json", "as_json", is_flag=True, help="Print each message as a line of JSON.")
def generate(
    connection: Connection,
    text: str | None,
    chat: bool,
    system: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Stream an answer to TEXT, or to standard input."""
    options |= shared.read_input(text, chat, system)
    with connection.open() as client:
        started = False
        try:
            for chunk in client.generate(**options):
                started = True
                if as_json:
                    shared.write_json(chunk)
                else:
                    shared.write(chunk.text)
        finally:
            if started and not as_json:
                shared.write("\n")
    shared.warn_if_cut_short(chunk)
