"""The most that one request may hold. Each is far above real use, and bounds the work it causes."""

from collections.abc import Sized

from tokenwire_server.errors import CallError, Reason

REQUEST_BYTES = 8 * 2**20
MESSAGES = 8192
STOP_SEQUENCES = 128
STOP_SEQUENCE_BYTES = 1024
STOP_TOKEN_IDS = 1024
LOGIT_BIAS_ENTRIES = 65_536
REQUEST_ID_CHARACTERS = 128
CACHE_SALT_CHARACTERS = 256
CHOICES = 64
LOGPROBS = 20
TOOLS = 256
CONSTRAINT_BYTES = 256 * 2**10
JSON_DEPTH = 64
JSON_BYTES = 2**20

# What a gRPC client accepts unless it is told otherwise.
RESPONSE_BYTES = 4 * 2**20


def check_size(field: str, value: Sized, limit: int, unit: str = "entries") -> None:
    if len(value) > limit:
        message = f"has {len(value)} {unit}; the limit is {limit}"
        raise CallError(Reason.LIMIT_EXCEEDED, message, field=field, size=len(value), limit=limit)
