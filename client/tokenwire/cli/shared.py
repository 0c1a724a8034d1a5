"""What the client commands have in common: options, input and output."""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click
from google.protobuf import json_format
from google.protobuf.message import Message as Proto

from tokenwire import Message
from tokenwire.cli import output
from tokenwire.v1 import generation_pb2 as pb

F = TypeVar("F", bound=Callable[..., Any])


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def switch(name: str, help: str) -> Callable[[Any], Any]:
    """Make a flag that leaves its field unset, and so at the server's default, unless given."""
    return click.option(name, default=None, is_flag=True, help=help)


json_option = click.option("--json", "as_json", is_flag=True, help="Print the response as JSON.")
timeout_option = click.option(
    "--timeout", type=float, metavar="SECONDS", help="A deadline for the answer."
)
system_option = click.option("--system", metavar="TEXT", help="A system message.")
image_option = click.option(
    "--image",
    "images",
    type=click.File("rb"),
    multiple=True,
    callback=lambda _, __, files: [file.read() for file in files],
    help="A PNG, JPEG or WebP file to ask about. Repeatable.",
)
prompt_options = together(
    click.argument("text", required=False),
    click.option("--chat", is_flag=True, help="Send TEXT as a user's message, not as raw text."),
    system_option,
    switch("--add-bos/--no-add-bos", "Whether to start with the BOS token."),
    click.option(
        "--truncate", "truncation", flag_value="keep_end", help="Cut a long prompt's start."
    ),
)
answer_options = together(
    click.option("--max-tokens", type=int, help="The most tokens to generate."),
    click.option("--min-tokens", type=int, help="The fewest tokens to generate."),
    click.option("--stop", multiple=True, metavar="TEXT", help="A stop sequence. Repeatable."),
    click.option("--temperature", type=float, help="0 takes the most likely token."),
    click.option("--top-k", type=int, help="Sample from this many tokens."),
    click.option("--top-p", type=float, help="Sample from this much probability."),
    click.option("--min-p", type=float, help="Drop tokens below this share of the best."),
    click.option("--repetition-penalty", type=float, help="1 is off."),
    click.option("--frequency-penalty", type=float, help="0 is off."),
    click.option("--presence-penalty", type=float, help="0 is off."),
    click.option("--seed", type=int, help="Makes a sampled answer repeatable."),
    click.option("--max-reasoning-tokens", type=int, help="The most tokens to think for."),
    click.option(
        "--thinking/--no-thinking",
        "template_args",
        default=None,
        callback=lambda _, __, on: None if on is None else {"enable_thinking": on},
        help="Whether a model that can think before a chat's answer does.",
    ),
    click.option("--adapter", metavar="NAME", help="One of the server's adapters."),
    click.option("--priority", type=int, help="Higher goes first in the queue."),
    timeout_option,
)


def read_input(
    text: str | None, chat: bool, system: str | None, images: Sequence[bytes] = ()
) -> dict[str, Any]:
    """Return the `prompt` or the `messages` that a command's arguments describe."""
    if text is None and sys.stdin.isatty():
        raise click.UsageError("give TEXT, or pipe it to standard input")
    if text in (None, "-"):
        try:
            text = sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise click.ClickException(
                f"standard input is not UTF-8 (byte {error.start})"
            ) from error
    if not (chat or images) and system is None:
        return {"prompt": text}
    return {"messages": [*system_messages(system), user_message(text or "", images)]}


def user_message(text: str, images: Sequence[bytes]) -> Message:
    """The images come first, as most models were trained."""
    return {"role": "user", "content": [*images, text] if images else text}


def system_messages(system: str | None) -> list[Message]:
    return [] if system is None else [{"role": "system", "content": system}]


def write_chunk(chunk: pb.GenerateResponse) -> None:
    if count := chunk.start.truncated_tokens:
        output.write_aside(f"[the context is full: the oldest {count} tokens are left out]\n")
    if chunk.reasoning:
        output.write_aside(chunk.reasoning)
    output.write(chunk.text)


def write_json(message: Proto, indent: int | None = None) -> None:
    fields = json_format.MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    output.write(json.dumps(fields, indent=indent, ensure_ascii=False) + "\n")


def report_ending(last: pb.GenerateResponse, max_tokens: int | None) -> None:
    """Raise if the context cut the answer short, and say so if a token limit did."""
    if last.finish_reason == pb.FINISH_REASON_CONTEXT_FULL:
        raise output.CommandError("the answer was cut short, because the context is full")
    if last.finish_reason == pb.FINISH_REASON_MAX_TOKENS:
        if not max_tokens or last.usage.completion_tokens < max_tokens:
            output.write_aside("[cut short at the server's token limit]\n")
        elif sys.stderr.isatty():  # A script knows of the limit that it set.
            output.write_aside("[cut short at the token limit]\n")
