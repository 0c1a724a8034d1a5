"""The `tokenwire generate` command."""

from typing import IO, Any

import click

from tokenwire.cli import files, output, shared
from tokenwire.cli.connection import Connection, connection_options
from tokenwire.v1 import generation_pb2 as pb

_FILE = click.File("rb")


@click.command()
@connection_options
@shared.prompt_options
@shared.image_option
@shared.answer_options
@shared.switch("--suppress-eos", "Do not let the model end its turn.")
@shared.switch("--echo", "Print the prompt before the answer.")
@shared.switch("--keep-special-tokens", "Spell out special tokens.")
@click.option("--messages", type=_FILE, help="A JSON file of messages; TEXT is added to them.")
@click.option("--json-schema", type=_FILE, help="Answer with JSON that matches this file.")
@click.option("--regex", metavar="PATTERN", help="Answer with a text that matches.")
@click.option("--choice", multiple=True, metavar="TEXT", help="A possible answer. Repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print each message as a line of JSON.")
def generate(
    connection: Connection,
    text: str | None,
    chat: bool,
    system: str | None,
    images: list[bytes],
    messages: IO[bytes] | None,
    json_schema: IO[bytes] | None,
    choice: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Stream an answer to TEXT, or to standard input.

    The model's thinking goes to standard error. An answer that fills the context, or was cut short
    of its constraint, is an error.
    """
    options["json_schema"] = files.read_schema(json_schema) if json_schema else None
    options["choices"] = choice or None
    constraints = sum(options[name] is not None for name in ("json_schema", "regex", "choices"))
    if constraints > 1:
        raise click.UsageError("give only one of --json-schema, --regex and --choice")
    if messages:
        if images and text is None:
            raise click.UsageError("--image goes with TEXT; give a question about it")
        question = [] if text is None else shared.read_input(text, True, None, images)["messages"]
        history = files.read_messages(messages)
        options["messages"] = [*shared.system_messages(system), *history, *question]
    else:
        options |= shared.read_input(text, chat, system, images)
    if options["template_args"] and "messages" not in options:
        raise click.UsageError("--thinking and --no-thinking are for a chat; add --chat")
    with connection.open() as client:
        parts: list[str] = []
        try:
            for chunk in client.generate(**options):
                parts.append(chunk.text)
                if as_json:
                    shared.write_json(chunk)
                else:
                    shared.write_chunk(chunk)
        finally:
            if parts and not as_json:
                output.write("\n")
        if _added_nothing("".join(parts), chunk, options):
            model = client.get_model(timeout=options["timeout"])
            hint = "; to ask it a question, add --chat" if "chat" in model.capabilities else ""
            output.write_aside(f"[the model added nothing to the text{hint}]\n")
    if constraints and chunk.finish_reason != pb.FINISH_REASON_EOS:
        reason = pb.FinishReason.Name(chunk.finish_reason)
        raise click.ClickException(f"the answer was cut short of its constraint, by {reason}")
    shared.report_ending(chunk, options["max_tokens"])


def _added_nothing(printed: str, last: pb.GenerateResponse, options: dict[str, Any]) -> bool:
    """Return whether the model ended a raw prompt at once, as a chat model often does."""
    if "prompt" not in options or last.finish_reason != pb.FINISH_REASON_EOS:
        return False
    return not printed.removeprefix(options["prompt"] if options["echo"] else "").strip()
