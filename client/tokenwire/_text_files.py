"""Files that people type, as editors save them."""

import re

# What HTTP allows in a header, less the space, which would be a sign of a stray word.
_TOKEN = re.compile(r"[!-~]+")


def decode(content: bytes) -> str:
    """UTF-8 or UTF-16, with the BOM dropped and plain newlines. Raises `ValueError`."""
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return content.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def bearer_tokens(content: bytes) -> list[str]:
    """One for each line that is neither blank nor a `#` comment. Errors never quote a line."""
    tokens = []
    for number, line in enumerate(decode(content).splitlines(), 1):
        if (token := line.strip()) and not token.startswith("#"):
            if not is_bearer_token(token):
                raise ValueError(f"line {number} is not a token: use printable ASCII and no spaces")
            tokens.append(token)
    return tokens


def is_bearer_token(text: str) -> bool:
    return bool(_TOKEN.fullmatch(text))
