"""Render conversations with a template so that no part of them vanishes.

Templates drop, without a word, what their authors did not foresee. At start, sample conversations
show which rewrites a template needs. Each request is then rendered once more with a mark in each
part, and is refused if a mark is missing. A tool is tried alone, in one form after another.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TypeAlias

from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.formats.calls import CallFormat
from tokenwire_server.formats.detection import TRIAL_ARGUMENTS, TRIAL_NAME
from tokenwire_server.preprocess.chat import rewrites, tool_forms
from tokenwire_server.preprocess.chat.conversation import (
    REASONING_KEYS,
    Conversation,
    Entry,
    call_entry,
    tool_entry,
)
from tokenwire_server.preprocess.chat.marks import DESCRIPTION, Marks, Part
from tokenwire_server.preprocess.chat.results import results_in_order
from tokenwire_server.preprocess.chat.rewrites import Rewrite
from tokenwire_server.preprocess.chat.template import ChatTemplate

# These are samples, and the sets of rewrites that may mend them, the least intrusive first.
_Remedy: TypeAlias = tuple[Sequence[str], Sequence[Sequence[Rewrite]]]

_MAX_REMEMBERED_TOOLS = 4096
# The least intrusive comes first.
_FORMS = (tool_forms.as_sent, tool_forms.inlined, tool_forms.completed, tool_forms.quoted)
_WORD = {"type": "string", "description": "The word."}
_SCHEMA = {"type": "object", "properties": {"word": _WORD}, "required": ["word"]}
_TOOL = tool_entry(TRIAL_NAME, "Finds a word.", _SCHEMA)
_NAMED_SAMPLES = {
    "system": "system system user assistant system user",
    "developer": "developer developer user assistant developer user",
    "user": "system user assistant system user",
    "assistant": "user text+call tool assistant user",
}
# Templates disagree on the form of a call's arguments, and of the content beside it.
CALL_FORMS: Sequence[Sequence[Rewrite]] = (
    [rewrites.arguments_as_text],
    [rewrites.null_beside_calls],
    [rewrites.arguments_as_text, rewrites.null_beside_calls],
)


class Layout:
    """In each list of rewrites, the last applies first."""

    def __init__(self, template: ChatTemplate, named_tokens: Mapping[str, str]) -> None:
        self.template, self._named_tokens = template, named_tokens
        self._always: list[Rewrite] = []  # The model needs these, whatever its template renders.
        self._remedies: list[Rewrite] = []
        self._calls: CallFormat | None = None
        self._forms: dict[bytes, tool_forms.Form | None] = {}  # An agent resends its tools.
        self.names_in_text = rewrites.names_in_text(())

    def adapt(self, calls: CallFormat | None, *, shows_calls: bool = False) -> "Layout":
        """Return the layout for chats with tools in a format, or for those without any."""
        adapted, template = Layout(self.template, self._named_tokens), self.template
        adapted._calls = calls
        knows_tools = bool(calls) and (shows_calls or "tools" in template.variables)
        adapted._adopt(_message_remedies(template), with_tools=knows_tools)
        if calls and knows_tools:
            adapted._adopt(_tool_remedies(calls), with_tools=True)
        elif calls:
            # Such a template may well print the role "tool", which its model has never seen.
            spelled = (rewrites.tools_as_instructions(calls), rewrites.calls_as_text(calls))
            adapted._always += [*spelled, rewrites.results_as_user]
        if "developer" not in template.source:
            adapted._always.append(rewrites.developer_as_system)
        if calls and calls.history_id:
            adapted._always.append(rewrites.ids_of_the_form(calls.history_id))
        hidden = [role for role in _NAMED_SAMPLES if not adapted._shows_names(role)]
        adapted.names_in_text = rewrites.names_in_text(hidden)
        adapted._always += [adapted.names_in_text, results_in_order]
        return adapted

    def render(self, chat: Conversation) -> str:
        chat, always = self._with_whole_tools(chat)
        # Each tool has been checked, so here one shows that the template prints them at all.
        checked, changes = replace(chat, tools=[_TOOL] if chat.tools else []), always
        if (lost := self._lost_parts(checked, changes)) != [] and self._remedies:
            changes = [*self._remedies, *always]
            lost = self._lost_parts(checked, changes)
        rendered = self.render_with(chat, changes)
        if lost:
            message = f"the chat template would drop {lost[0].what}; move it, or leave it out"
            raise CallError(Reason.TEMPLATE_REJECTED, message, field=lost[0].field)
        return rendered

    def render_with(self, chat: Conversation, changes: Sequence[Rewrite] = ()) -> str:
        for rewrite in reversed(changes):
            chat = rewrite(chat)
        ours = {"tools": chat.tools, "strftime_now": chat.now.strftime}
        return self.template.render(
            chat.messages,
            {**chat.variables, **self._named_tokens, **ours},
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            image_marker=chat.image_marker,
        )

    def _with_whole_tools(self, chat: Conversation) -> tuple[Conversation, Sequence[Rewrite]]:
        """Put each tool in a form that the template prints whole, or else spell them all out."""
        tools = []
        for tool in chat.tools:
            if not (form := self._form_of(tool, chat)):
                assert self._calls  # Validation has refused tools on a model with no format.
                spelled = rewrites.tools_as_instructions(self._calls)
                return chat, [rewrites.without_tools, spelled, *self._always]
            tools.append(form(tool))
        return replace(chat, tools=tools), self._always

    def _form_of(self, tool: Entry, chat: Conversation) -> tool_forms.Form | None:
        key = hashlib.sha256(ascii([chat.cache_partition, tool, chat.variables]).encode()).digest()
        with suppress(KeyError):
            return self._forms[key]
        question = replace(sample("user", with_tools=False), variables=chat.variables)
        changes = [*self._remedies, *self._always]

        def is_whole(form: tool_forms.Form) -> bool:
            trial = replace(question, tools=[form(tool)])
            lost = self._lost_parts(trial, changes)
            if lost and form is tool_forms.quoted:  # Its description holds the schema.
                lost = [part for part in lost if part == DESCRIPTION]
            # A template may take the marks, which are strings, and fail on the values themselves.
            return lost == [] and self._attempt(trial, changes) is not None

        if len(self._forms) >= _MAX_REMEMBERED_TOOLS:
            self._forms.clear()
        self._forms[key] = form = next(filter(is_whole, _FORMS), None)
        return form

    def _shows_names(self, role: str) -> bool:
        """Tell whether the template prints the name of this role's speaker, wherever it stands."""
        chat = sample(_NAMED_SAMPLES[role], with_tools=False)
        named = [m | {"name": "Zebra"} if m["role"] == role else m for m in chat.messages]
        text = self._attempt(replace(chat, messages=named), [*self._remedies, *self._always]) or ""
        return text.count("Zebra") >= sum(message["role"] == role for message in named)

    def _adopt(self, remedies: Sequence[_Remedy], *, with_tools: bool) -> None:
        for samples, options in remedies:
            losses = partial(
                self._losses, [sample(each, with_tools=with_tools) for each in samples]
            )
            if losses(self._remedies):
                candidates = ([*self._remedies, *each] for each in ([], *options))
                self._remedies = min(candidates, key=losses)

    def _losses(self, chats: Sequence[Conversation], changes: Sequence[Rewrite]) -> int:
        lost = ((chat, self._lost_parts(chat, changes)) for chat in chats)
        return sum(len({*(Marks(chat).parts if parts is None else parts)}) for chat, parts in lost)

    def _lost_parts(self, chat: Conversation, changes: Sequence[Rewrite]) -> list[Part] | None:
        """Return the parts that the template drops, or `None` if it refuses the conversation."""
        marks = Marks(chat)
        rendered = self._attempt(marks.chat, changes)
        return None if rendered is None else marks.lost(rendered)

    def _attempt(self, chat: Conversation, changes: Sequence[Rewrite]) -> str | None:
        try:
            return self.render_with(chat, changes)
        except CallError as error:
            if error.reason is Reason.LIMIT_EXCEEDED:  # The request's time is up.
                raise
            return None


def sample(roles: str, *, with_tools: bool, call_id: str = "call_{}") -> Conversation:
    """Make a conversation from words such as "user text+call+call tool tool"."""

    def messages() -> Iterator[Entry]:
        calls = results = 0
        for word in roles.split():
            if word == "tool":
                answered, results = call_id.format(results), results + 1
                yield {"role": word, "content": "A", "tool_call_id": answered, "name": TRIAL_NAME}
            elif "call" in word:
                ids = map(call_id.format, range(calls, calls := calls + word.count("call")))
                made = [call_entry(each, TRIAL_NAME, TRIAL_ARGUMENTS) for each in ids]
                thought = dict.fromkeys(REASONING_KEYS, "Hm.")
                content = "Hi" if "text" in word else ""
                yield {"role": "assistant", "content": content, "tool_calls": made, **thought}
            else:
                yield {"role": word, "content": "Hi"}

    tools = [_TOOL] if with_tools else []
    return Conversation(messages=list(messages()), tools=tools, now=datetime.now())


def _message_remedies(template: ChatTemplate) -> list[_Remedy]:
    later = ["system user assistant system user", "user assistant system user", "user system"]
    remedies: list[_Remedy] = [
        (["user assistant user"], [[rewrites.empty_reasoning]]),
        (["system user"], [[rewrites.instructions_as_user]]),
        (["system user assistant"], [[rewrites.instructions_in_last_question]]),
        (["system system user"], [[rewrites.one_opening_message]]),
        (later, [[rewrites.later_instructions_as_user], [rewrites.later_instructions_first]]),
    ]
    if "developer" in template.source:
        samples = ["developer user", "system developer user", "user assistant developer user"]
        remedies.append((samples, [[rewrites.developer_as_system]]))
    return remedies


def _tool_remedies(calls: CallFormat) -> list[_Remedy]:
    one_call, two_turns = ["user call tool"], "assistant user call tool"
    return [
        (["user"], [[rewrites.tools_as_instructions(calls)]]),
        (one_call, [[rewrites.nine_character_ids], *CALL_FORMS]),
        ([*one_call, f"user call tool {two_turns}"], [[rewrites.calls_as_text(calls)]]),
        (one_call, [[rewrites.results_as_user]]),
        (["user call+call tool tool"], [[rewrites.one_call_at_a_time]]),
        (
            ["user text+call tool", f"user text+call tool text+call tool {two_turns}"],
            [[rewrites.text_before_calls], [rewrites.one_text_in_a_turn]],
        ),
    ]
