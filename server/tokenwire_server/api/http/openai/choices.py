"""What completions and chat completions share: a list of choices, its usage and its stream."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from tokenwire_server.api.http import errors
from tokenwire_server.api.http.fields import Int32
from tokenwire_server.api.http.replies import OUT_OF_ROOM, Json, Reply, estimate_mark, event, new_id
from tokenwire_server.api.http.requests import RequestBuilder
from tokenwire_server.core.errors import CallError
from tokenwire_server.core.types import Chunk, Delta, Ending, FinishReason, Usage


def read_shared_options(builder: RequestBuilder) -> bool:
    """Read what both APIs take, and tell whether the answer is to stream."""
    body = builder.body
    builder.read_options()
    builder.read("n", "n", Int32)
    builder.read("output.prompt_logprobs", "prompt_logprobs", Int32)
    body.refuse("best_of", "is not supported, unless it equals n", builder.get("n") or 1)
    streams = bool(body.take("stream", bool))
    if streams and builder.get("output.prompt_logprobs") is not None:
        raise body.unsupported("prompt_logprobs", "has no place in a stream")
    return streams


def finish_reason(ending: Ending | None) -> str | None:
    if not ending:
        return None
    if ending.reason is FinishReason.TOOL_CALLS:
        return "tool_calls"
    return "length" if ending.reason in OUT_OF_ROOM else "stop"


class ChoicesReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, builder: RequestBuilder) -> None:
        self.vocabulary = builder.model.vocabulary
        # An operator's default may give logprobs that the caller has not asked for.
        self.gives_logprobs = builder.get("output.logprobs") is not None
        self.gives_prompt_logprobs = builder.get("output.prompt_logprobs") is not None
        options = builder.body.object("stream_options")
        self._ends_with_usage = bool(options.take("include_usage", bool))
        self._usage_throughout = options.take("continuous_usage_stats", bool)
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": builder.model_name,
            "system_fingerprint": builder.model.fingerprint,
        }

    def events(self, chunk: Chunk) -> bytes:
        head = self._head
        if self._ends_with_usage:
            head = head | {"usage": _usage(chunk.usage) if self._usage_throughout else None}
        return b"".join(event(head | {"choices": [each]}) for each in self._streamed(chunk.delta))

    def last_events(self, usage: Usage) -> bytes:
        counts = event(self._head | {"choices": [], "usage": _usage(usage)})
        return counts * self._ends_with_usage + b"data: [DONE]\n\n"

    def error_events(self, error: CallError) -> bytes:
        return event(errors.for_openai(error))

    def whole(self, choices: Sequence[Delta], usage: Usage) -> Json:
        return self._head | {
            "object": self.whole_object,
            "choices": list(map(self._choice, choices)),
            "usage": _usage(usage),
        }

    @abstractmethod
    def _streamed(self, delta: Delta) -> Iterator[Json]:
        """Yield the choice of each event."""

    @abstractmethod
    def _choice(self, answer: Delta) -> Json: ...


def _usage(usage: Usage) -> Json:
    return estimate_mark(usage) | {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
