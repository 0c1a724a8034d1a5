"""The most that one request may hold. Each limit is far above real use, and bounds its work.

The manual's table of limits is generated from these lines and their comments.
"""

from collections.abc import Sized

from tokenwire_server.core.errors import CallError, Reason

REQUEST_BYTES = 8 * 2**20  # Bytes in an encoded request.
RESPONSE_BYTES = 4 * 2**20  # Bytes in a unary response, which is all that gRPC clients accept.
HTTP_RESPONSE_BYTES = 32 * 2**20  # Bytes in an answer over HTTP that is not streamed.
HTTP_BODY_VALUES = 500_000  # Objects, arrays and strings in a request over HTTP.
HTTP_PROMPTS = 2048  # Prompts in one request to `/v1/completions`.
HTTP_PROMPT_TOKENS = 2**20  # Tokens in all the prompts of such a list.
HTTP_CHOICES = 8192  # Choices for all the prompts of such a list.
MESSAGES = 8192  # Messages in a chat.
TOOL_CALLS = 8192  # Tool calls in all the messages of a chat.
PARTS = 16_384  # Parts in all the messages of a chat.
IMAGES = 32  # Images in a chat.
IMAGE_BYTES = 7 * 2**20  # Bytes in one image.
IMAGE_PIXELS = 64 * 2**20  # Pixels in one image.
TOOLS = 256  # Tools in a chat.
STOP_SEQUENCES = 128  # Entries of `stopping.sequences`.
STOP_SEQUENCE_BYTES = 1024  # Bytes in one stop sequence.
STOP_TOKEN_IDS = 1024  # Entries of `stopping.token_ids`.
LOGIT_BIAS_ENTRIES = 65_536  # Entries of `sampling.logit_bias`.
REQUEST_ID_CHARACTERS = 128  # Characters in `request_id`.
CACHE_SALT_CHARACTERS = 256  # Characters in `cache_salt`.
CHOICES = 64  # The value of `n`, which the slots and the queue together also bound.
CANDIDATES = 1024  # Candidates in a call of `Score`.
INPUTS = 2048  # Texts in a call of `Embed` or `Rerank`.
TOKENS_PER_QUEUE_PLACE = 256  # Tokens that may wait for `Embed` or `Rerank`, per `--max-queue`.
LOGPROBS = 20  # Alternatives to a logprob.
JSON_BYTES = 2**20  # Bytes in a field that holds JSON.
JSON_DEPTH = 64  # Levels of nesting in a field that holds JSON.
CONSTRAINT_BYTES = 256 * 2**10  # Bytes in a constraint, or in all schemas of enforced tools.
SUBSCHEMAS = 4096  # Subschemas in an enforced schema.
ALTERNATIVES = 2048  # Combinations of the `anyOf` or `oneOf` branches that an `allOf` joins.
SCHEMA_STEPS = 100_000  # Steps to multiply out the references and unions of an enforced schema.
GRAMMAR_CHARACTERS = 4_000_000  # Characters in the grammar that is made of enforced tools.
REGEX_CHARACTERS = 8192  # Characters in `constraint.regex`.
BACKLOG_BYTES = 256 * 2**20  # Bytes of requests that are arriving, or wait for one kind of worker.
PREPROCESS_SECONDS = 30  # Seconds of CPU time to render and tokenize a prompt.
HOOK_SECONDS = 60  # Seconds for one call of the operator's hooks.


def check_size(field: str, value: Sized, limit: int, unit: str = "entries") -> None:
    check_count(field, len(value), limit, unit)


def check_count(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        message = f"has {count} {unit}; the limit is {limit}"
        raise CallError(Reason.LIMIT_EXCEEDED, message, field=field, size=count, limit=limit)


def check_response(least_bytes: int, hint: str, *, over_http: bool = False) -> None:
    """A gRPC client would drop a larger message, with an error that does not say what to do.

    HTTP clients set no such limit, so theirs only bounds the server's memory.
    """
    limit = HTTP_RESPONSE_BYTES if over_http else RESPONSE_BYTES
    if least_bytes > limit:
        message = f"the response passes the limit of {limit} bytes for one message; {hint}"
        raise CallError(Reason.RESPONSE_TOO_LARGE, message, limit=limit)
