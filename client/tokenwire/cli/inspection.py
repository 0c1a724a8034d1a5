"""The commands that ask a server something without generating."""

import sys
from dataclasses import replace
from typing import Any

import click
from google.protobuf import json_format
from google.protobuf.message import Message

from tokenwire.cli import output, shared
from tokenwire.cli.connection import Connection, connection_options

_timeout_option = click.option(
    "--timeout", default=10.0, show_default=True, metavar="SECONDS", help="A deadline for the call."
)


@click.command()
@connection_options
@shared.prompt_options
@_timeout_option
@shared.json_option
def tokenize(
    connection: Connection,
    text: str | None,
    chat: bool,
    system: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Print the token ids of TEXT, or of standard input."""
    options |= shared.read_input(text, chat, system)
    with connection.open() as client:
        response = client.tokenize(**options)
    if as_json:
        shared.write_json(response)
    else:
        click.echo(" ".join(map(str, response.token_ids)))


@click.command()
@connection_options
@_timeout_option
@shared.json_option
def info(connection: Connection, timeout: float, as_json: bool) -> None:
    """Describe the served model, its defaults and its limits."""
    with connection.open() as client:
        model = client.get_model(timeout=timeout)
    if as_json:
        shared.write_json(model, indent=2)
    else:
        _print_fields(_fields(model))


@click.command()
@connection_options
@_timeout_option
@click.option("--service", default="", metavar="NAME", help="`liveness`: ask only if it is alive.")
def health(connection: Connection, timeout: float, service: str) -> None:
    """Exit with 0 if the server is ready for calls, and with 1 if not."""
    # A health check needs no token, and an exec probe inherits the variable that names the server's
    # own token file.
    with replace(connection, token=None, token_file=None).open() as client:
        serving = client.health(service, timeout=timeout)
    click.echo("SERVING" if serving else "NOT_SERVING")
    sys.exit(not serving)


def _fields(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _print_fields(fields: dict[str, Any], indent: str = "") -> None:
    for name, value in fields.items():
        if isinstance(value, dict):
            output.write(f"{indent}{name}:\n")
            _print_fields(value, indent + "  ")
        else:
            output.write(f"{indent}{name}: {value}\n")
