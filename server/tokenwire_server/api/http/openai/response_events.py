"""The answers of `/v1/responses`, where each block is an item of the output."""

import itertools
import time
from collections.abc import Iterator, Mapping

import msgspec

from tokenwire_server.api.http import errors
from tokenwire_server.api.http.blocks import Block, BlockReply, Kind
from tokenwire_server.api.http.openai import logprobs
from tokenwire_server.api.http.replies import OUT_OF_ROOM, Json, estimate_mark, named_event, new_id
from tokenwire_server.api.http.requests import RequestBuilder
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError
from tokenwire_server.core.types import Delta, Request, Usage

_ID_PREFIXES = {Kind.REASONING: "rs_", Kind.TEXT: "msg_", Kind.CALL: "fc_"}
_EVENTS = {
    Kind.REASONING: "reasoning_text",
    Kind.TEXT: "output_text",
    Kind.CALL: "function_call_arguments",
}


class ResponseReply(BlockReply):
    def __init__(
        self,
        request: Request,
        builder: RequestBuilder,
        repeated: Json,
        namespaced: Mapping[str, tuple[str, str]],
        shows_reasoning: bool,
    ) -> None:
        super().__init__(request, shows_reasoning=shows_reasoning)
        self._namespaced, self._vocabulary = namespaced, builder.model.vocabulary
        self._head = repeated | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": builder.model_name,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }
        self._numbers = itertools.count()
        self._item_id = ""  # This is the open block's.
        self._output: list[Json] = []
        self._gives_logprobs = request.output.logprobs is not None
        self._unsent_logprobs: list[msgspec.Raw] = []
        self._item_logprobs: list[msgspec.Raw] = []
        self._logprob_bytes = 0

    def last_events(self, usage: Usage) -> bytes:
        response = self._finished(usage)
        return named_event(self._event(response["status"], response=response))

    def error_events(self, error: CallError) -> bytes:
        """The specification has the error's fields at the top, but the SDK looks for `error`."""
        body = errors.for_openai(error)
        first = body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)}
        codes = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
        code = codes.get(errors.status_of(error), "server_error")
        failed = self._response("failed", error={"code": code, "message": first["message"]})
        return named_event(first) + named_event(self._event("failed", response=failed))

    def _feed(self, delta: Delta) -> Iterator[Json]:
        if self._gives_logprobs:
            entries = logprobs.for_chat(delta.logprobs, self._vocabulary)
            self._unsent_logprobs += entries
            # The last events repeat them all, so a stream has the limit of a whole answer.
            self._logprob_bytes += sum(map(len, entries))
            limits.check_response(self._logprob_bytes, "ask for fewer top_logprobs", over_http=True)
        return super()._feed(delta)

    def _began(self, usage: Usage) -> Iterator[Json]:
        response = self._response("in_progress")
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def _opened(self, block: Block) -> Iterator[Json]:
        self._item_id, self._item_logprobs = new_id(_ID_PREFIXES[block.kind]), []
        item = self._item(block, "in_progress", [])
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind is not Kind.CALL:
            yield self._event_in(block, "content_part.added", part=self._part(block))

    def _written(self, block: Block, text: str) -> Iterator[Json]:
        event = self._event_in(block, f"{_EVENTS[block.kind]}.delta", delta=text)
        yield event | {"logprobs": self._take_logprobs()} if block.kind is Kind.TEXT else event

    def _closed(self, block: Block) -> Iterator[Json]:
        done, parts = f"{_EVENTS[block.kind]}.done", []
        if block.kind is Kind.CALL:
            yield self._event_in(block, done, arguments=block.text, **self._name(block))
        else:
            scores = {}
            if block.kind is Kind.TEXT:
                self._take_logprobs()
                scores = {"logprobs": self._item_logprobs}
            parts = [self._part(block)]
            yield self._event_in(block, done, text=block.text, **scores)
            yield self._event_in(block, "content_part.done", part=parts[0])
        item = self._item(block, "incomplete" if block.cut_short else "completed", parts)
        self._output.append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _finished(self, usage: Usage) -> Json:
        counts = estimate_mark(usage) | {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if self.ending.reason not in OUT_OF_ROOM:
            return self._response("completed", usage=counts)
        why = {"reason": "max_output_tokens"}
        return self._response("incomplete", usage=counts, incomplete_details=why)

    def _response(self, status: str, **fields: object) -> Json:
        return self._head | {"status": status, "output": [*self._output], **fields}

    def _item(self, block: Block, status: str, parts: list[Json]) -> Json:
        item = {"id": self._item_id, "status": status}
        if block.kind is Kind.REASONING:
            return item | {"type": "reasoning", "summary": [], "content": parts}
        if block.kind is Kind.TEXT:
            return item | {"type": "message", "role": "assistant", "content": parts}
        call = {"call_id": block.call.id, "arguments": block.text, **self._name(block)}
        return item | {"type": "function_call", **call}

    def _part(self, block: Block) -> Json:
        part = {"type": _EVENTS[block.kind], "text": block.text}
        if block.kind is Kind.REASONING:
            return part
        return part | {"annotations": [], "logprobs": [*self._item_logprobs]}

    def _name(self, block: Block) -> Json:
        namespace, name = self._namespaced.get(block.call.name, ("", block.call.name))
        return {"name": name, "namespace": namespace} if namespace else {"name": name}

    def _take_logprobs(self) -> list[msgspec.Raw]:
        taken, self._unsent_logprobs = self._unsent_logprobs, []
        self._item_logprobs += taken
        return taken

    def _event_in(self, block: Block, name: str, /, **fields: object) -> Json:
        part = {} if block.kind is Kind.CALL else {"content_index": 0}
        return self._event(name, item_id=self._item_id, output_index=block.index, **part, **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
