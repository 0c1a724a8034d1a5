"""Images as OpenAI's and Anthropic's messages carry them. The server reads them the same way."""

import base64
import re

_HEAD = re.compile(r"\s*data:[^,]*;base64,", re.IGNORECASE)


def decode_data_url(url: str, /) -> bytes:
    """Raise `ValueError` for any other URL, since nothing is ever fetched."""
    if not (head := _HEAD.match(url)):
        raise ValueError("an image is never fetched; send it as data:image/png;base64,...")
    return decode_base64(url[head.end() :])


def decode_base64(text: str, /) -> bytes:
    """Take wrapped lines, either alphabet and missing padding, or raise `binascii.Error`."""
    data = b"".join(text.encode().split()).rstrip(b"=")
    return base64.b64decode(data + b"=" * (-len(data) % 4), altchars=b"-_", validate=True)
