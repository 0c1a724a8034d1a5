"""Preprocess the requests of an embedding model or a reranker."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tokenwire_backends import Capability, Tokenizer
from tokenwire_backends.pooling import PoolingInfo, PoolingInput
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, invalid
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import EmbedRequest, Request, RerankRequest
from tokenwire_server.core.workers import raise_if_cancelled
from tokenwire_server.preprocess import validation
from tokenwire_server.preprocess.chunks import LazyTokens, encode_in_chunks
from tokenwire_server.preprocess.extensions import Hooks
from tokenwire_server.preprocess.input_template import InputRenderer

# A text is counted until it would fill the context this many times, and the rest is estimated.
_MAX_COUNTED_CONTEXTS = 16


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
        self._renderer: InputRenderer | None = None
        if template := pooling.template:
            self._renderer = InputRenderer(model.name, template, pairs=not pooling.dimensions)

    def plan_embedding(self, request: EmbedRequest) -> PoolingPlan:
        self._check(Capability.EMBED, request.model, "inputs", request.inputs)
        if request.dimensions is not None:
            validation.check_range("dimensions", request.dimensions, 1, self._pooling.dimensions)
        prompt, hooks = self._prompt(request.prompt_name), self._extensions.for_request()
        texts = (hooks.on_input(text, None) for text in request.inputs)
        return self._plan_whole(prompt, ([text] for text in texts), "inputs", request.truncate)

    def plan_reranking(self, request: RerankRequest) -> PoolingPlan:
        self._check(Capability.RERANK, request.model, "texts", request.texts)
        if not request.query:
            raise invalid("query", "is empty; send what the texts are to be ranked by")
        if request.top_n is not None:
            validation.check_range("top_n", request.top_n, 1)
        prompt, hooks = self._prompt(request.prompt_name), self._extensions.for_request()
        query = hooks.on_input(request.query, None)
        texts = (hooks.on_input(text, None) for text in request.texts)
        if not self._renderer:
            return self._plan_pairs(self._read(prompt + query), texts, request.truncate)
        # Truncation cuts one end of the whole input, so it could drop all of each text.
        if (alone := self._read(self._text(prompt, [query, ""]))).counted > self._room:
            raise self._too_long([alone], "query", "shorten it")
        return self._plan_whole(
            prompt, ([query, text] for text in texts), "texts", request.truncate
        )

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
        is_query = self._renderer and not self._pooling.dimensions
        text = self._text(self._prompt(None), [text, ""] if is_query else [text])
        limits.check_response(len(text), "send less text")
        return [*self._frame.before, *self._encode(text), *self._frame.after], text

    def _plan_whole(
        self, prompt: str, inputs: Iterable[list[str]], field: str, truncates: bool
    ) -> PoolingPlan:
        """Plan inputs that are each tokenized as one text."""
        frame, plan, unpooled = self._frame, PoolingPlan(), self._unpooled_tokens(prompt)
        suffix = (
            self._renderer.suffix(prompt, self._encode)[-self._room :] if self._renderer else []
        )
        for index, texts in enumerate(inputs):
            text, name = self._read(self._text(prompt, texts)), f"{field}[{index}]"
            ids = text.kept(self._room)
            if excess := self._excess([text], name, truncates=truncates):
                plan.truncated_tokens += excess
                ids = ids[: self._room - len(suffix)] + suffix
            framed = self._checked(name, [*frame.before, *ids, *frame.after])
            plan.inputs.append(PoolingInput(framed, len(framed), min(unpooled, len(framed) - 1)))
        return plan

    def _plan_pairs(self, query: LazyTokens, texts: Iterable[str], truncates: bool) -> PoolingPlan:
        """Plan pairs whose two sides are tokenized apart, and put into the frame."""
        self._excess([query], "query", truncates=truncates)
        frame, plan = self._frame, PoolingPlan()
        for index, text in enumerate(map(self._read, texts)):
            name = f"texts[{index}]"
            plan.truncated_tokens += self._excess([query, text], name, truncates=truncates)
            kept_query, kept_text = _longest_first(query, text, self._room)
            first = [*frame.before, *query.kept(kept_query)]
            second = [*frame.between, *text.kept(kept_text), *frame.after]
            framed, typed = self._checked(name, first + second), frame.second_type_from
            plan.inputs.append(
                PoolingInput(framed, len(framed) if typed is None else len(first) + typed)
            )
        return plan

    def _text(self, prompt: str, texts: list[str]) -> str:
        return self._renderer.render(prompt, texts) if self._renderer else prompt + texts[0]

    def _unpooled_tokens(self, prompt: str) -> int:
        """sentence-transformers counts the framed prompt, less a special token at its end."""
        if self._pooling.pools_prompt or not prompt:
            return 0
        framed = [*self._frame.before, *self._encode(prompt), *self._frame.after]
        return len(framed) - len(self.model.vocabulary.special_ids.intersection(framed[-1:]))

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
        raise_if_cancelled()
        return encode_in_chunks(self._tokenizer.encode, text)

    def _read(self, text: str) -> LazyTokens:
        raise_if_cancelled()
        tokens = LazyTokens(self._tokenizer.encode, text, from_end=self._pooling.cuts_start)
        tokens.count_beyond(self.model.info.context_length * _MAX_COUNTED_CONTEXTS)
        return tokens

    def _excess(self, texts: list[LazyTokens], field: str, *, truncates: bool) -> int:
        """Return how many of an input's own tokens do not fit. Raise if they may not be cut."""
        excess = max(sum(text.estimate for text in texts) - self._room, 0)
        if excess and not truncates:
            raise self._too_long(texts, field, "split it, or set truncate")
        return excess

    def _too_long(self, texts: list[LazyTokens], field: str, hint: str) -> CallError:
        context = self.model.info.context_length
        tokens = self._frame.length + sum(text.estimate for text in texts)
        about = "" if all(text.is_complete for text in texts) else "about "
        what = f"makes an input of {about}{tokens} tokens, but the context holds {context}"
        sizes = {"prompt_tokens": tokens, "context_length": context}
        return CallError(Reason.PROMPT_TOO_LONG, f"{what}; {hint}", field=field, **sizes)

    def _checked(self, field: str, ids: list[int]) -> list[int]:
        if not ids:
            raise invalid(field, "has no tokens; send some text")
        validation.check_token_ids(field, ids, self.model.vocab_size)
        return ids


def _longest_first(query: LazyTokens, text: LazyTokens, room: int) -> tuple[int, int]:
    """Return how much is kept of each side of a pair. The longer gets the odd token of `room`."""
    while room % 2:  # Which is longer is known only once the shorter is counted to its end.
        behind = min(query, text, key=lambda side: (side.counted, side.is_complete))
        if behind.is_complete:
            break
        behind.count_beyond(behind.counted)
    first, second = query.counted, text.counted
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (shorter, longer) if first <= second else (longer, shorter)
