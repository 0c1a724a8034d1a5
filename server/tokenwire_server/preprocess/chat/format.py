"""A model's chat templates, and the formats of tool calls and reasoning that they show."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tokenwire_backends import Tokenizer
from tokenwire_server.core.errors import CallError, invalid
from tokenwire_server.formats import detection
from tokenwire_server.formats.output import markers
from tokenwire_server.formats.registry import REASONING_FORMATS, TOOL_FORMATS
from tokenwire_server.preprocess.chat import rewrites
from tokenwire_server.preprocess.chat.conversation import Conversation
from tokenwire_server.preprocess.chat.layout import CALL_FORMS, Layout, sample
from tokenwire_server.preprocess.chat.template import ChatTemplate

_OUR_VARIABLES = {"messages", "tools", "add_generation_prompt", "strftime_now"}
THINKING_SWITCH = "enable_thinking"
_PLACEHOLDER = re.compile(r"\$\w+")
_TAG = re.compile(r"\s*(<[^<>\s]+>)")


class ChatFormat:
    def __init__(
        self,
        template: ChatTemplate,
        tool_template: ChatTemplate | None,
        named_tokens: Mapping[str, str],
        tool_format: str,
        reasoning_format: str,
    ) -> None:
        """Each format is a name, "auto" or "none"."""
        self._named_tokens = named_tokens
        plain, for_tools = (Layout(t, named_tokens) for t in (template, tool_template or template))
        trials = "\n".join(_trials(for_tools))
        probe = detection.TemplateProbe(template.source, template.hash, trials)
        call_evidence = partial(detection.call_evidence, template=probe)
        thinking_evidence = partial(detection.thinking_evidence, template=probe)
        tool_format = detection.choose(TOOL_FORMATS, tool_format, call_evidence)
        reasoning_format = detection.choose(REASONING_FORMATS, reasoning_format, thinking_evidence)
        self.calls, self.thinking = (
            TOOL_FORMATS.get(tool_format),
            REASONING_FORMATS.get(reasoning_format),
        )
        self.tool_format = tool_format if self.calls else ""
        self.reasoning_format = reasoning_format if self.thinking else ""
        self.template_hashes = (template.hash, for_tools.template.hash)
        self._plain = self._for_tools = plain.adapt(None)
        if self.calls:
            shows_calls = detection.shows_call(self.calls, trials)
            self._for_tools = for_tools.adapt(self.calls, shows_calls=shows_calls)

    @property
    def variables(self) -> frozenset[str]:
        """Name the variables by which a request can change its prompt or its answer."""
        known = self._variables_of(self._plain) | self._variables_of(self._for_tools)
        return known | {THINKING_SWITCH} if self.thinking or "thinking" in known else known

    @property
    def literals(self) -> frozenset[str]:
        """Return the fixed texts that may stand beside a caller's in a prompt."""
        written = self.calls.literals if self.calls else ()
        pieces = (piece for text in written for piece in _PLACEHOLDER.split(text))
        return self._plain.template.literals.union(self._for_tools.template.literals, pieces)

    def render(self, chat: Conversation) -> str:
        layout = self._layout(chat)
        known = self._variables_of(layout)
        if unknown := chat.variables.keys() - known - {THINKING_SWITCH}:
            takes = ", ".join(sorted(known | {THINKING_SWITCH}))
            message = f"the chat template takes no variable {min(unknown)!r}; it takes {takes}"
            raise invalid("chat.template_args_json", message)
        if THINKING_SWITCH in chat.variables.keys() - known:
            # DeepSeek's and Kimi's templates have this name for it.
            variables = {"thinking": chat.variables[THINKING_SWITCH], **chat.variables}
            chat = replace(chat, variables=variables)
        return layout.render(chat)

    def with_names_told(self, chat: Conversation) -> Conversation:
        """Put the names that the template would not print into the texts, as `render` does."""
        return self._layout(chat).names_in_text(chat)

    def ignores_thinking_switch(self, chat: Conversation) -> bool:
        """Tell whether a chat turns thinking off, and its template has no means to."""
        is_off = chat.variables.get(THINKING_SWITCH) is False
        return is_off and THINKING_SWITCH not in self._layout(chat).template.variables

    def marker_ids(self, tokenizer: Tokenizer) -> dict[str, int]:
        """Return the id of each marker that is one token."""
        return _one_token_texts(sorted(markers([self.thinking, self.calls])), tokenizer)

    def end_of_turn(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> int | str | None:
        """Return the tag that ends the model's turn, by id if it has one, unless `end_ids` do.

        Many fine-tunes keep their base model's EOS, and never write it.
        """
        first, answer, last = (chat := sample("user assistant user", with_tools=False)).messages
        messages = [first, answer | {"content": "Answer."}, last | {"content": "Question."}]
        try:
            rendered = self._plain.render(replace(chat, messages=messages))
        except CallError:
            return None
        between = rendered.partition("Answer.")[2].partition("Question.")[0]
        if any(token in end_ids for token in tokenizer.encode(between)):
            return None
        tag = _TAG.match(between)
        if not tag or tag[1] in markers([self.thinking, self.calls]):
            return None
        return _one_token_texts([tag[1]], tokenizer).get(tag[1], tag[1])

    def _variables_of(self, layout: Layout) -> frozenset[str]:
        return layout.template.variables.difference(_OUR_VARIABLES, self._named_tokens)

    def _layout(self, chat: Conversation) -> Layout:
        return self._for_tools if chat.uses_tools else self._plain


def _trials(layout: Layout) -> Iterator[str]:
    """Yield a chat with one call, in each form that the template takes."""
    chat = sample("user call tool", with_tools=True, call_id="a1b2c3d4{}")
    named_ids = {each.history_id for each in TOOL_FORMATS.values()} - {""}
    for changes in ([], *CALL_FORMS, *([rewrites.ids_of_the_form(each)] for each in named_ids)):
        with suppress(CallError):
            yield layout.render_with(chat, changes)


def _one_token_texts(texts: list[str], tokenizer: Tokenizer) -> dict[str, int]:
    pieces = tokenizer.vocabulary.pieces
    # This takes the last token, since a SentencePiece tokenizer may put a space before it.
    last = {text: tokenizer.encode(text)[-1] for text in texts}
    return {text: i for text, i in last.items() if i < len(pieces) and pieces[i] == text.encode()}
