"""`/v1/completions`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tokenwire_server.api.http.fields import Fields, Int32
from tokenwire_server.api.http.openai import logprobs
from tokenwire_server.api.http.openai.choices import (
    ChoicesReply,
    finish_reason,
    read_shared_options,
)
from tokenwire_server.api.http.replies import Json, Translation
from tokenwire_server.api.http.requests import RequestBuilder
from tokenwire_server.core import limits
from tokenwire_server.core.errors import invalid
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import Delta, Tokens, Usage

_DEFAULT_MAX_TOKENS = 16  # This is OpenAI's.


def translate(body: Fields, model: ServedModel) -> Translation:
    builder = RequestBuilder(body, model)
    body.discard("raw", True)  # Ollama's word for a prompt with no template, as each is here.
    body.rename("prompt", "inputs")
    body.rename("echo", "return_full_text")
    for synonym in ("top_logprobs", "n_probs", "top_n_tokens"):
        body.discard(synonym, 0)
        body.rename("logprobs", synonym)
    streams = read_shared_options(builder)
    builder.read_bos(default=True)
    builder.read("output.logprobs", "logprobs", Int32)
    builder.read("output.echo", "echo", bool)
    _settle_length(builder)
    reply = CompletionReply(builder)
    if builder.get("output.echo") and reply.gives_logprobs:
        if streams and (builder.get("n") or 1) > 1:
            raise body.unsupported("n", "must be 1 in a stream that has both echo and logprobs")
        if not reply.gives_prompt_logprobs:
            builder.set("output.prompt_logprobs", builder.get("output.logprobs"), "logprobs")
    builder.sources["tokens"] = "prompt"
    requests = [builder.build(**prompt) for prompt in _read_prompts(body)]
    return Translation(requests, builder.sources, reply, streams)


def _settle_length(builder: RequestBuilder) -> None:
    field, operators = "stopping.max_tokens", builder.model.operator_defaults.stopping.max_tokens
    if builder.get(field) == 0:
        builder.set("prompt_only", True, "max_tokens")
        builder.set(field, 1, "max_tokens")
    elif not (builder.get(field) or builder.get("unlimited") or operators):
        least = builder.get("stopping.min_tokens") or 0
        builder.set(field, max(_DEFAULT_MAX_TOKENS, least), "max_tokens")


def _read_prompts(body: Fields) -> list[dict[str, Any]]:
    """`prompt` is a text, a list of token ids, or a list of either."""
    if not isinstance(given := body.peek("prompt"), list):
        return [{"prompt": body.need("prompt", str)}]
    if not given:
        raise invalid("prompt", "is empty; send at least one")
    if not isinstance(given[0], str | list):
        return [{"tokens": Tokens(body.take("prompt", tuple[Int32, ...]) or ())}]
    limits.check_size("prompt", given, limits.HTTP_PROMPTS)
    prompts = body.take("prompt", list[str | tuple[Int32, ...]]) or []
    return [{"prompt": p} if isinstance(p, str) else {"tokens": Tokens(p)} for p in prompts]


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, builder: RequestBuilder) -> None:
        super().__init__(builder)
        self._choices_of_a_prompt: int = builder.get("n") or 1
        follower = partial(
            logprobs.CompletionLogprobs,
            self.vocabulary,
            echoes=builder.get("output.echo"),
            keeps_special=bool(builder.get("output.keep_special_tokens")),
        )
        self._logprobs = defaultdict[int, logprobs.CompletionLogprobs](follower)

    def whole(self, choices: Sequence[Delta], usage: Usage) -> Json:
        """The service gives a prompt's logprobs once, with the first of its choices."""
        firsts = (
            choices[each.choice - each.choice % self._choices_of_a_prompt] for each in choices
        )
        pairs = zip(choices, firsts, strict=True)
        return super().whole(
            [replace(c, prompt_logprobs=f.prompt_logprobs) for c, f in pairs], usage
        )

    def _streamed(self, delta: Delta) -> Iterator[Json]:
        has_logprobs = self.gives_logprobs and (delta.logprobs or delta.prompt_logprobs)
        if delta.text or delta.ending or has_logprobs:
            yield self._choice(delta)

    def _choice(self, answer: Delta) -> Json:
        choice = {
            "index": answer.choice,
            "text": answer.text,
            "logprobs": self._logprobs[answer.choice].feed(answer) if self.gives_logprobs else None,
            "finish_reason": finish_reason(answer.ending),
        }
        if self.gives_prompt_logprobs:
            choice["prompt_logprobs"] = logprobs.for_prompt(answer.prompt_logprobs, self.vocabulary)
        return choice
