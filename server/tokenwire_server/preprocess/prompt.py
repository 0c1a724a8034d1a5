"""Render, tokenize and truncate a prompt, so that it has one BOS and fits the context."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import dropwhile

from tokenwire_backends import Tokenizer
from tokenwire_backends.images import ImageSpan, Vision
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import Request
from tokenwire_server.postprocess.detokenizer import detokenize
from tokenwire_server.preprocess.chat.conversation import (
    IMAGE_STAND_IN,
    Conversation,
    opening_length,
)
from tokenwire_server.preprocess.chat.format import ChatFormat
from tokenwire_server.preprocess.chunks import encode_in_chunks
from tokenwire_server.preprocess.extensions import Hooks
from tokenwire_server.preprocess.guard import SpecialTokenGuard, is_disguised
from tokenwire_server.preprocess.images import ImageLayouts, PromptImage

# A text up to this many characters is tokenized whole, even if most of it is then truncated.
_COUNTED_CHARACTERS = 2**20
_HEAD_CHARACTERS = 256  # These show whether a text starts with the BOS.


@dataclass(frozen=True, slots=True)
class LengthBudget:
    """How a prompt and its answer share the context. By default there is no limit."""

    context: int = sys.maxsize
    max_tokens: int | None = None
    truncates: bool = False

    def cut_to(self, length: int) -> int | None:
        """Return the length that a prompt is truncated to, or `None` if it stays whole."""
        if self.max_tokens is None:
            longest, target = self.context - 1, self.context * 3 // 4
        else:
            longest = target = self.context - min(self.max_tokens, self.context // 2)
        return target if self.truncates and length > longest else None

    def check(self, length: int, field: str, qualifier: str = "") -> None:
        if length >= (context := self.context):
            message = (
                f"the prompt has {qualifier}{length} tokens, but the context of {context} holds "
                f"{context - 1} and one to answer with"
            )
            sizes = {"prompt_tokens": length, "context_length": context}
            raise CallError(Reason.PROMPT_TOO_LONG, message, field=field, **sizes)


@dataclass(frozen=True, slots=True)
class Prompt:
    field: str  # An error about the prompt names this field of the request.
    add_bos: bool
    text: str | None = None  # It is `None` if the ids do not come from a text as they stand.
    chat: Conversation | None = None
    ids: Sequence[int] = ()
    truncated_tokens: int = 0  # These are not in `ids`.
    images: Sequence[PromptImage] = ()  # These are all of the request's, even if it is truncated.
    shown: Sequence[PromptImage] = ()  # These are in `ids`, in this order.
    spans: tuple[ImageSpan, ...] = ()  # They are known once `ids` are final.


class PromptBuilder:
    """It is safe to share between threads."""

    def __init__(
        self,
        model: ServedModel,
        tokenizer: Tokenizer,
        chat: ChatFormat | None,
        vision: Vision | None = None,
    ) -> None:
        self._model, self._tokenizer, self._chat_format = model, tokenizer, chat
        self._vocabulary = vocabulary = tokenizer.vocabulary
        self._guard = SpecialTokenGuard(tokenizer, chat.literals if chat else ())
        self._layouts = ImageLayouts(vision, vocabulary) if vision else None
        # A tokenizer that only counts has no piece for its one id, and so gives no such bound.
        self._longest_piece = max(map(len, vocabulary.pieces)) if any(vocabulary.pieces[:1]) else 0

    def render(self, request: Request, hooks: Hooks, now: datetime) -> Prompt:
        """Apply the input hooks and the chat template. A message's special text is disguised."""
        add_bos = bool(request.add_bos)
        if request.tokens:
            return Prompt("tokens.ids", add_bos, ids=request.tokens.ids)
        if not request.chat:
            add_bos = self._vocabulary.adds_bos if request.add_bos is None else add_bos
            return Prompt("prompt", add_bos, hooks.on_input(request.prompt or "", None))
        chat = Conversation.of(request.chat, now, request.cache_partition)
        for message in chat.messages:
            runs = IMAGE_STAND_IN.split(message["content"])
            is_all = len(runs) == 1
            runs[::2] = [
                hooks.on_input(t, message["role"]) if t or is_all else "" for t in runs[::2]
            ]
            message["content"] = "".join(runs)
        assert self._chat_format  # Validation has refused a chat on a model with no template.
        if not self._model.gives_tokens:  # Such a backend may lay the messages out itself.
            chat = self._chat_format.with_names_told(chat)
        if not request.chat.allow_special_tokens:
            chat = self._guarded(chat)
        prompt = Prompt("chat", add_bos)
        if self._layouts:
            chat = replace(chat, image_marker=self._layouts.marker)
            prompt = replace(prompt, images=self._layouts.read(request.chat))
        return self._rendered(prompt, chat)

    def tokenize(self, prompt: Prompt, budget: LengthBudget) -> Prompt:
        if prompt.text is None:
            ids = self._one_bos(prompt.ids, True) if prompt.add_bos else prompt.ids
            return replace(prompt, ids=ids)
        # The tokenizer is spared what even the longest tokens could not fit.
        text = prompt.text
        kept = max(budget.context * self._longest_piece, _COUNTED_CHARACTERS)
        if not budget.truncates:
            budget.check(self._fewest_tokens(text), prompt.field, "at least ")
        elif self._longest_piece and len(text) > kept + _HEAD_CHARACTERS:
            text = text[:_HEAD_CHARACTERS] + text[-kept:]
        tokenized_share = len(text) / len(prompt.text) if prompt.text else 1
        if self._layouts and prompt.images:
            ids, shown = self._layouts.encode(text, prompt.images, self._guard.encode)
            text = self._layouts.spell(text, prompt.images)
        else:
            ids, shown = self._guard.encode(text), []
        ids = self._one_bos(ids, prompt.add_bos)
        skipped = round(len(ids) * (1 / tokenized_share - 1))
        text = self._guard.reveal(text)
        return replace(prompt, text=text, ids=ids, truncated_tokens=skipped, shown=shown)

    def truncate(self, prompt: Prompt, budget: LengthBudget) -> Prompt:
        """Cut the prompt's start if the request allows it, and refuse one that is too long."""
        ids, length = prompt.ids, len(prompt.ids) + prompt.truncated_tokens
        if (target := budget.cut_to(length)) is not None:
            if prompt.chat:
                prompt = self._last_turns(prompt, prompt.chat, target, budget.context)
            else:
                has_bos = ids[0] == self._vocabulary.bos_id
                kept = self._one_bos(ids[max(len(ids) - target + has_bos, 0) :], has_bos)
                prompt = replace(prompt, text=None, ids=kept)
            prompt = replace(prompt, truncated_tokens=length - len(prompt.ids))
        budget.check(len(prompt.ids), prompt.field)
        return prompt

    def continuation(self, text: str) -> list[int]:
        """Tokenize plain text that follows a prompt, so with no space of the tokenizer's own."""
        return encode_in_chunks(partial(self._tokenizer.encode_plain, after_special=True), text)

    def text_of(self, prompt: Prompt, *, keep_special_tokens: bool) -> str:
        if prompt.text is not None:
            return prompt.text
        return detokenize(self._vocabulary, prompt.ids, keep_special_tokens=keep_special_tokens)

    def _guarded(self, chat: Conversation) -> Conversation:
        disguised = chat.with_own_values(self._guard.disguise)
        if self._model.gives_tokens:
            return disguised
        # A text backend tokenizes the prompt again, and would parse what we had kept plain.
        for index, message in enumerate(disguised.messages):
            if any(is_disguised(self._guard.settle(text)) for text in message.values()):
                why = "cannot keep a special token's text plain; remove it, or allow_special_tokens"
                raise self._model.unsupported(f"chat.messages[{index}]", why)
        return chat

    def _rendered(self, prompt: Prompt, chat: Conversation) -> Prompt:
        assert self._chat_format
        return replace(prompt, text=self._guard.settle(self._chat_format.render(chat)), chat=chat)

    def _last_turns(self, whole: Prompt, chat: Conversation, target: int, context: int) -> Prompt:
        """Keep the opening instructions and as many of the last turns as fit, but at least one."""
        messages = chat.messages
        opening = opening_length(messages) % len(messages)
        turns = [i for i, m in enumerate(messages) if m["role"] == "user"] or [opening]

        def last(count: int) -> Prompt:
            kept = replace(chat, messages=[*messages[:opening], *messages[turns[-count] :]])
            return self._rendered(whole, kept)

        def too_many(count: int) -> bool:
            if self._fewest_tokens((prompt := last(count)).text or "") > target:
                return True
            return len(self.tokenize(prompt, LengthBudget()).ids) > target

        # Doubling first keeps the work in proportion to the turns that fit.
        fit = 1
        while 2 * fit <= len(turns) and not too_many(2 * fit):
            fit *= 2
        fit += bisect_left(range(fit + 1, min(2 * fit, len(turns) + 1)), True, key=too_many)
        return self.tokenize(last(fit), LengthBudget(context))

    def _fewest_tokens(self, text: str) -> int:
        return len(text) // self._longest_piece if self._longest_piece else 0

    def _one_bos(self, ids: Sequence[int], add_bos: bool) -> Sequence[int]:
        bos_id = self._vocabulary.bos_id
        if bos_id is None or not (add_bos or bos_id in ids[:1]):
            return ids
        return [bos_id, *dropwhile(bos_id.__eq__, ids)]
