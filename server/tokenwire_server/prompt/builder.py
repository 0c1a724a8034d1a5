"""Turn each of the three inputs into a prompt: one BOS, and short enough for the context."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Any

from tokenwire_backends import Tokenizer
from tokenwire_server.errors import CallError, Reason
from tokenwire_server.prompt.chat_format import ChatFormat, Conversation
from tokenwire_server.prompt.guard import SpecialTokenGuard
from tokenwire_server.prompt.template import Message
from tokenwire_server.stream.detokenizer import detokenize


@dataclass(frozen=True, slots=True, kw_only=True)
class Fit:
    """How long a prompt may be."""

    refuse_above: int | None = None
    cut_above: int | None = None
    cut_to: int = 0

    def cuts(self, length: int) -> bool:
        return self.cut_above is not None and length > self.cut_above


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: list[int]
    text: str | None = None  # `None` if the ids do not come from a text as they stand.
    truncated_tokens: int = 0
    messages: Sequence[Message] = ()  # Those of a chat that are left after truncation.


class PromptBuilder:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat | None) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary = tokenizer.vocabulary
        self._chat_format = chat_format
        self._guard = SpecialTokenGuard(tokenizer)
        # A tokenizer that only counts has no piece for its one id, and so gives no such bound.
        self._longest_piece = max(map(len, vocabulary.pieces)) if any(vocabulary.pieces[:1]) else 0

    def from_text(self, text: str, add_bos: bool | None, fit: Fit) -> Prompt:
        self._refuse_hopeless(text, fit, "prompt")
        add_bos = self._vocabulary.adds_bos if add_bos is None else add_bos
        ids = self._with_one_bos(self._tokenizer.encode(text), add_bos)
        return check_fit(self._keep_end(Prompt(ids, text), fit), fit, "prompt")

    def from_ids(self, ids: list[int], add_bos: bool | None, fit: Fit) -> Prompt:
        if add_bos:
            ids = self._with_one_bos(ids, add_bos)
        return check_fit(self._keep_end(Prompt(ids), fit), fit, "tokens.ids")

    def from_chat(self, chat: Conversation, add_bos: bool | None, fit: Fit) -> Prompt:
        if not chat.allow_special_tokens:
            messages, tools, variables = self._disguise([chat.messages, chat.tools, chat.variables])
            chat = replace(chat, messages=messages, tools=tools, variables=variables)
        rendered = self._render(chat)
        self._refuse_hopeless(rendered, fit, "chat")
        prompt = replace(self._encode_chat(rendered, add_bos), messages=chat.messages)
        if fit.cuts(len(prompt.ids)):
            shorter = self._drop_oldest_turns(chat, add_bos, fit.cut_to)
            prompt = replace(shorter, truncated_tokens=len(prompt.ids) - len(shorter.ids))
        return check_fit(prompt, fit, "chat")

    def text_of(self, prompt: Prompt, *, keep_special_tokens: bool) -> str:
        if prompt.text is not None:
            return prompt.text
        return detokenize(self._vocabulary, prompt.ids, keep_special_tokens=keep_special_tokens)

    def holds_special_text(self, text: str) -> bool:
        return self._guard.disguise(text) != text

    def _disguise(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._guard.disguise(value)
        if isinstance(value, dict):
            return {self._disguise(key): self._disguise(item) for key, item in value.items()}
        return list(map(self._disguise, value)) if isinstance(value, list) else value

    def _render(self, chat: Conversation) -> str:
        if self._chat_format is None:
            message = "this model has no chat template; send `prompt`, or set --chat-template"
            raise CallError(Reason.NO_CHAT_TEMPLATE, message, field="chat")
        return self._chat_format.render(chat)

    def _encode_chat(self, rendered: str, add_bos: bool | None) -> Prompt:
        ids = self._with_one_bos(self._guard.encode(rendered), bool(add_bos))
        return Prompt(ids, self._guard.reveal(rendered))

    def _drop_oldest_turns(self, chat: Conversation, add_bos: bool | None, target: int) -> Prompt:
        """The longest ending of the chat within `target` tokens; at the least, its last turn."""
        messages = chat.messages
        opening = next((i for i, m in enumerate(messages) if m["role"] != "system"), 0)
        turns = [i for i, m in enumerate(messages) if m["role"] == "user"] or [opening]

        def starting_at(turn: int) -> Prompt:
            kept = [*messages[:opening], *messages[turn:]]
            prompt = self._encode_chat(self._render(replace(chat, messages=kept)), add_bos)
            return replace(prompt, messages=kept)

        first_fit = bisect_left(turns[:-1], True, key=lambda t: len(starting_at(t).ids) <= target)
        return starting_at(turns[first_fit])

    def _with_one_bos(self, ids: list[int], add_bos: bool) -> list[int]:
        bos_id = self._vocabulary.bos_id
        if bos_id is None or not (add_bos or ids[:1] == [bos_id]):
            return ids
        return [bos_id, *dropwhile(bos_id.__eq__, ids)]

    def _keep_end(self, prompt: Prompt, fit: Fit) -> Prompt:
        ids = prompt.ids
        if not fit.cuts(len(ids)):
            return prompt
        has_bos = ids[0] == self._vocabulary.bos_id
        kept = self._with_one_bos(ids[len(ids) - fit.cut_to + has_bos :], has_bos)
        return Prompt(kept, truncated_tokens=len(ids) - len(kept))

    def _refuse_hopeless(self, text: str, fit: Fit, field: str) -> None:
        """Spare the tokenizer a text that even the longest tokens could not fit."""
        fewest = len(text) // self._longest_piece if self._longest_piece else 0
        if fit.cut_above is None and fit.refuse_above is not None and fewest > fit.refuse_above:
            raise _too_long(fewest, fit.refuse_above, field, "at least ")


def check_fit(prompt: Prompt, fit: Fit, field: str) -> Prompt:
    if fit.refuse_above is not None and len(prompt.ids) > fit.refuse_above:
        raise _too_long(len(prompt.ids), fit.refuse_above, field)
    return prompt


def _too_long(tokens: int, limit: int, field: str, qualifier: str = "") -> CallError:
    message = (
        f"the prompt has {qualifier}{tokens} tokens, but the context of {limit + 1} holds "
        f"{limit} and one to answer with"
    )
    return CallError(
        Reason.PROMPT_TOO_LONG, message, field=field, prompt_tokens=tokens, context_length=limit + 1
    )
