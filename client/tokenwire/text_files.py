"""Read the files that people type. The client and the server share these rules."""

import io
import json
import re

# HTTP allows these characters in a header. It allows a space too, but that would be a sign of a
# stray word.
_TOKEN = re.compile(r"[!-~]+")
# As a token, a heading, a rule or another language's comment would let in whoever guesses it.
_DECORATION = re.compile(r"\[.*\]|.*:|\W+|(//|;).*")


def decode(content: bytes, errors: str = "strict") -> str:
    """Return the text with no BOM and with plain newlines, or raise `ValueError`."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def listed_lines(text: str) -> dict[str, int]:
    """Map each line that is neither blank nor a `#` comment to where it first stands."""
    lines: dict[str, int] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line and not line.startswith("#"):
            lines.setdefault(line, number)
    return lines


def bearer_tokens(content: bytes) -> dict[str, int]:
    """Map each token to the number of its line. An error never quotes a line."""
    tokens = listed_lines(decode(content))
    for token, number in tokens.items():
        if not is_bearer_token(token):
            raise ValueError(f"line {number} is not a token: use printable ASCII and no spaces")
        if _DECORATION.fullmatch(token):
            raise ValueError(f"line {number} looks like a heading or a comment; start it with #")
    return tokens


def is_bearer_token(text: str) -> bool:
    return bool(_TOKEN.fullmatch(text))
