"""Read the files that people type. The client and the server share these rules."""

import io
import json
import re

# HTTP allows these characters in a header. It allows a space too, but that would be a sign of a
# stray word.
_TOKEN = re.compile(r"[!-~]+")


def decode(content: bytes) -> str:
    """Return the text with no BOM and with plain newlines, or raise `ValueError`."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def bearer_tokens(content: bytes) -> list[str]:
    """Return each line that is neither blank nor a `#` comment. An error never quotes a line."""
    tokens = []
    for number, line in enumerate(decode(content).splitlines(), 1):
        if (token := line.strip()) and not token.startswith("#"):
            if not is_bearer_token(token):
                raise ValueError(f"line {number} is not a token: use printable ASCII and no spaces")
            tokens.append(token)
    return tokens


def is_bearer_token(text: str) -> bool:
    return bool(_TOKEN.fullmatch(text))
