"""The commands that embed, rerank and score."""

import json
import re
import sys
from typing import IO, Any

import click

from tokenwire import TokenwireError
from tokenwire.cli import files, output, shared
from tokenwire.cli.connection import Connection, connection_options

# A larger request could pass the limits of a message, on its way there or back.
_TEXTS_IN_A_CALL = 64
_INPUT = re.compile(r"inputs\[(\d+)\]")

_text_options = shared.together(
    click.argument("texts", nargs=-1, metavar="[TEXT]..."),
    click.option("--file", type=click.File("rb"), help="A file with a text on each line."),
    click.option("--truncate", is_flag=True, help="Cut the end of what does not fit."),
    click.option("--prompt-name", metavar="NAME", help="One of the model's prompts."),
    shared.timeout_option,
)


@click.command()
@connection_options
@_text_options
@shared.switch("--normalize/--no-normalize", "Whether each vector has a length of 1.")
@click.option("--dimensions", type=int, help="Keep this many of the first values.")
def embed(
    connection: Connection, texts: tuple[str, ...], file: IO[bytes] | None, **options: Any
) -> None:
    """Print a JSON array for each TEXT, or for each line of a file or of standard input."""
    inputs = _read_texts(texts, file)
    with connection.open() as client:
        for start in range(0, len(inputs), _TEXTS_IN_A_CALL):
            try:
                response = client.embed(inputs[start : start + _TEXTS_IN_A_CALL], **options)
            except TokenwireError as error:
                if not (place := _INPUT.match(error.message)):
                    raise
                number, rest = start + int(place[1]) + 1, error.message[place.end() :]
                raise output.CommandError(f"text {number}{rest}") from error
            for embedding in response.embeddings:
                # Nine digits give back every float32 exactly.
                output.write(f"[{', '.join(f'{value:.9g}' for value in embedding.values)}]\n")


@click.command()
@connection_options
@click.argument("query")
@_text_options
@click.option("--raw-scores", is_flag=True, help="Give logits.")
@click.option("--top-n", type=int, help="Print only this many of the best.")
@shared.json_option
def rerank(
    connection: Connection,
    query: str,
    texts: tuple[str, ...],
    file: IO[bytes] | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Order each TEXT, or each line of a file or of standard input, by how well it answers QUERY.

    Each line of the output has a score, the text's index and the text, with tabs between them.
    """
    inputs = _read_texts(texts, file)
    with connection.open() as client:
        response = client.rerank(query, inputs, **options)
    if as_json:
        shared.write_json(response)
        return
    for rank in response.ranks:
        output.write(f"{rank.score:.6g}\t{rank.index}\t{_one_field(inputs[rank.index])}\n")


@click.command()
@connection_options
@shared.prompt_options
@click.option(
    "--candidate", multiple=True, required=True, metavar="TEXT", help="A continuation. Repeatable."
)
@click.option("--adapter", metavar="NAME", help="One of the server's adapters.")
@shared.timeout_option
@shared.json_option
def score(
    connection: Connection,
    text: str | None,
    chat: bool,
    system: str | None,
    candidate: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Tell how likely each candidate is to follow TEXT, or standard input.

    Each line of the output has a candidate's share, its logprob and its text, with tabs between.
    """
    options |= shared.read_input(text, chat, system)
    with connection.open() as client:
        response = client.score(candidates=candidate, **options)
    if as_json:
        shared.write_json(response)
        return
    for each, scored in zip(candidate, response.scores, strict=True):
        output.write(f"{scored.share:.4f}\t{scored.logprob:.4f}\t{_one_field(each)}\n")


def _read_texts(texts: tuple[str, ...], file: IO[bytes] | None) -> list[str]:
    if texts and file:
        raise click.UsageError("give TEXT or --file, not both")
    if not (texts or file) and sys.stdin.isatty():
        raise click.UsageError("give TEXT or --file, or pipe lines to standard input")
    return list(texts) or files.read_lines(file or sys.stdin.buffer)


def _one_field(text: str) -> str:
    """Quote a text, so that no tab or newline in it can pass for another field or line."""
    return json.dumps(text, ensure_ascii=False)
