"""Preprocess the requests of an embedding model or a reranker."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenwire_backends import Capability, Tokenizer
from tokenwire_backends.pooling import PoolingInfo, PoolingInput
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, invalid
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import EmbedRequest, Request, RerankRequest
from tokenwire_server.core.workers import checkpoint
from tokenwire_server.preprocess import validation
from tokenwire_server.preprocess.chunks import encode_in_chunks
from tokenwire_server.preprocess.extensions import Hooks


@dataclass(slots=True)
class PoolingPlan:
    inputs: list[PoolingInput] = field(default_factory=list)
    truncated_tokens: int = 0

    @property
    def tokens(self) -> int:
        return sum(len(each.token_ids) for each in self.inputs)


class PoolingPreprocessor:
    """Its methods block, and are safe to call from several threads. They raise `CallError`."""

    def __init__(
        self, model: ServedModel, pooling: PoolingInfo, tokenizer: Tokenizer, extensions: Hooks
    ) -> None:
        self.model, self._pooling, self._frame = model, pooling, pooling.frame
        self._tokenizer, self._extensions = tokenizer, extensions
        self._room = model.info.context_length - pooling.frame.length

    def plan_embedding(self, request: EmbedRequest) -> PoolingPlan:
        self._check(Capability.EMBED, request.model, "inputs", request.inputs)
        if request.dimensions is not None:
            validation.check_range("dimensions", request.dimensions, 1, self._pooling.dimensions)
        prompt, hooks = self._prompt(request.prompt_name), self._extensions.for_request()
        frame, plan, unpooled = self._frame, PoolingPlan(), 0
        if prompt and not self._pooling.pools_prompt:
            unpooled = len(frame.before) + len(self._encode(prompt))
        for index, text in enumerate(request.inputs):
            ids, name = self._encode(prompt + hooks.on_input(text, None)), f"inputs[{index}]"
            plan.truncated_tokens += self._excess(len(ids), name, truncates=request.truncate)
            framed = self._checked(name, [*frame.before, *ids[: self._room], *frame.after])
            plan.inputs.append(PoolingInput(framed, len(framed), min(unpooled, len(framed) - 1)))
        return plan

    def plan_reranking(self, request: RerankRequest) -> PoolingPlan:
        self._check(Capability.RERANK, request.model, "texts", request.texts)
        if not request.query:
            raise invalid("query", "is empty; send what the texts are to be ranked by")
        if request.top_n is not None:
            validation.check_range("top_n", request.top_n, 1)
        prompt, hooks = self._prompt(request.prompt_name), self._extensions.for_request()
        query = self._encode(prompt + hooks.on_input(request.query, None))
        self._excess(len(query), "query", truncates=request.truncate)
        frame, plan = self._frame, PoolingPlan()
        for index, text in enumerate(request.texts):
            ids, name = self._encode(hooks.on_input(text, None)), f"texts[{index}]"
            length = len(query) + len(ids)
            plan.truncated_tokens += self._excess(length, name, truncates=request.truncate)
            kept_query, kept_text = _longest_first(len(query), len(ids), self._room)
            first = [*frame.before, *query[:kept_query]]
            framed = self._checked(name, [*first, *frame.between, *ids[:kept_text], *frame.after])
            typed = frame.second_type_from
            plan.inputs.append(
                PoolingInput(framed, len(framed) if typed is None else len(first) + typed)
            )
        return plan

    def tokenize(self, request: Request) -> tuple[Sequence[int], str]:
        """Return the ids and the text of one input with its default prompt, however long."""
        validation.validate_tokenization(request, self.model)
        for name, is_set in (
            ("truncation", request.truncation),
            ("add_bos", request.add_bos is False),
        ):
            if is_set:
                raise CallError(
                    Reason.UNSUPPORTED, "is only for a model that generates", field=name
                )
        text = self._extensions.for_request().on_input(request.prompt or "", None)
        limits.check_response(len(text := self._prompt(None) + text), "send less text")
        return [*self._frame.before, *self._encode(text), *self._frame.after], text

    def _check(self, capability: Capability, name: str, field: str, texts: Sequence[str]) -> None:
        validation.check_model_name(name, self.model)
        self.model.require_task(capability)
        if not texts:
            raise invalid(field, "is empty; send at least one text")
        limits.check_size(field, texts, limits.INPUTS)

    def _prompt(self, name: str | None) -> str:
        prompts = self._pooling.prompts
        if (name := self._pooling.default_prompt if name is None else name) not in (*prompts, ""):
            known = ", ".join(sorted(prompts)) or "none"
            raise invalid("prompt_name", f"there is no prompt {name!r}; this model has {known}")
        return prompts.get(name, "")

    def _encode(self, text: str) -> list[int]:
        checkpoint()
        text = text.lower() if self._pooling.lowercases else text
        return encode_in_chunks(self._tokenizer.encode, text)

    def _excess(self, tokens: int, field: str, *, truncates: bool) -> int:
        """Return how many of an input's own tokens do not fit. Raise if they may not be cut."""
        if (excess := max(tokens - self._room, 0)) and not truncates:
            context = self.model.info.context_length
            message = (
                f"makes an input of {context + excess} tokens, but the context holds {context}; "
                "split it, or set truncate"
            )
            sizes = {"prompt_tokens": context + excess, "context_length": context}
            raise CallError(Reason.PROMPT_TOO_LONG, message, field=field, **sizes)
        return excess

    def _checked(self, field: str, ids: list[int]) -> list[int]:
        if not ids:
            raise invalid(field, "has no tokens; send some text")
        validation.check_token_ids(field, ids, self.model.vocab_size)
        return ids


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Return how much is kept of each side of a pair. The longer gets the odd token of `room`."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (shorter, longer) if first <= second else (longer, shorter)
