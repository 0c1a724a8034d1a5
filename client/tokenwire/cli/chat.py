"""The `tokenwire chat` command."""

import os
import re
import shlex
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from tokenwire import Client, Message, TokenwireError
from tokenwire.cli import output, shared
from tokenwire.cli.connection import Connection, connection_options
from tokenwire.cli.turns import read_turns
from tokenwire.v1 import generation_pb2 as pb

# A path, or a sentence that starts with a slash, is a question.
_COMMAND = re.compile(r"/[A-Za-z]+")
_HELP = """\
/image FILE  shows an image with the next question
/clear       forgets the conversation
/exit        ends it, as Ctrl-D does
/help        shows this
Ctrl-C stops an answer. At a terminal, a pasted paragraph is one turn.
"""


@click.command()
@connection_options
@shared.system_option
@shared.image_option
@shared.answer_options
def chat(connection: Connection, system: str | None, images: list[bytes], **options: Any) -> None:
    """Hold a conversation.

    Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit ends it. When the
    context is full, it says so and leaves out the oldest turns. Each --image goes with the first
    question, and /image FILE adds one to the next.
    """
    history = shared.system_messages(system)
    failed = False
    with connection.open() as client:
        model = client.get_model(timeout=options["timeout"])
        options["truncation"] = "keep_end" if "token_counts" in model.capabilities else None
        output.write_aside(f"Talking to {model.model}. /help lists the commands; Ctrl-D exits.\n")
        for turn in read_turns():
            if turn == "/exit":
                break
            if turn == "/clear":
                history, images = shared.system_messages(system), []
            elif turn == "/help":
                output.write_aside(_HELP)
            elif turn.split()[0] == "/image":
                try:
                    images.append(_read_image(turn.removeprefix("/image").strip()))
                except (OSError, ValueError) as error:
                    output.write_error(f"/image: {error}")
                    failed = True
            elif _COMMAND.fullmatch(turn):
                output.write_error(f"{turn} is not a command; /help lists them")
                failed = True
            else:
                question, images = shared.user_message(turn, images), []
                try:
                    answer, last = _answer(client, [*history, question], options)
                    if answer:
                        history += [question, {"role": "assistant", "content": answer}]
                    shared.report_ending(last, options["max_tokens"])
                except output.CommandError as error:
                    error.show()
                    failed = True
                except TokenwireError as error:
                    output.write_error(connection.explain(error))
                    failed = True
    # A script that pipes its questions in must be able to tell that one went unanswered.
    sys.exit(failed and not sys.stdin.isatty())


def _read_image(typed: str) -> bytes:
    """A terminal quotes or escapes the name of a file that is dragged into it."""
    if not typed:
        raise ValueError("give the name of a file")
    if not (path := Path(os.path.expanduser(typed))).exists():
        path = Path(os.path.expanduser(" ".join(shlex.split(typed))))
    return path.read_bytes()


def _answer(
    client: Client, messages: list[Message], options: dict[str, Any]
) -> tuple[str, pb.GenerateResponse]:
    """Print an answer, and return as much of it as was printed, and its last message."""
    parts, chunk = [], pb.GenerateResponse()
    stream = client.generate(messages=messages, **options)
    with suppress(KeyboardInterrupt), closing(stream):
        for chunk in stream:
            parts.append(chunk.text)
            shared.write_chunk(chunk)
    output.write("\n")
    return "".join(parts), chunk
