"""Render conversations with a template so that no part of them vanishes.

Templates drop, without a word, what their authors did not foresee. At start, sample conversations
show which rewrites a template needs. Each request is then rendered once more with a mark in place
of each part, and is refused if a mark is missing.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TypeAlias

from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.formats.calls import CallFormat
from tokenwire_server.formats.detection import TRIAL_ARGUMENTS, TRIAL_NAME
from tokenwire_server.preprocess.chat import rewrites
from tokenwire_server.preprocess.chat.conversation import (
    REASONING_KEYS,
    Conversation,
    Entry,
    call_entry,
    tool_entry,
)
from tokenwire_server.preprocess.chat.rewrites import Rewrite
from tokenwire_server.preprocess.chat.template import ChatTemplate

# These are samples, and the sets of rewrites that may mend them, the least intrusive first.
_Remedy: TypeAlias = tuple[Sequence[str], Sequence[Sequence[Rewrite]]]
_Part: TypeAlias = tuple[str, str]  # These are a field of the request, and what it holds.

_MARK = re.compile(r"Part\d+Mark")
_WORD = {"type": "string", "description": "The word."}
_SCHEMA = {"type": "object", "properties": {"word": _WORD}, "required": ["word"]}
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
        return adapted

    def render(self, chat: Conversation) -> str:
        changes = self._always
        if (lost := self._lost_parts(chat, changes)) != [] and self._remedies:
            changes = [*self._remedies, *self._always]
            lost = self._lost_parts(chat, changes)
        rendered = self._render_any_schema(chat, changes)
        if lost:
            field, what = lost[0]
            message = f"the chat template would drop {what}; move it, or leave it out"
            raise CallError(Reason.TEMPLATE_REJECTED, message, field=field)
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

    def _render_any_schema(self, chat: Conversation, changes: Sequence[Rewrite]) -> str:
        """Templates that describe a tool in their own words fail on schemas that they never met."""
        try:
            return self.render_with(chat, changes)
        except CallError:
            if chat.tools and self._calls:
                spelled = replace(rewrites.tools_as_instructions(self._calls)(chat), tools=())
                for attempt in (rewrites.plain_schemas(chat), spelled):
                    with suppress(CallError):
                        return self.render_with(attempt, changes)
            raise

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
        return sum(len(_marked(chat)[1] if parts is None else parts) for chat, parts in lost)

    def _lost_parts(self, chat: Conversation, changes: Sequence[Rewrite]) -> list[_Part] | None:
        """Return the parts that the template drops, or `None` if it refuses the conversation."""
        marked, parts = _marked(chat)
        try:
            found = set(_MARK.findall(self.render_with(marked, changes)))
        except CallError:
            return None
        return [part for mark, part in parts.items() if mark not in found]


def _marked(chat: Conversation) -> tuple[Conversation, dict[str, _Part]]:
    """Return a conversation of the same structure, and what each of its marks stands for."""
    parts: dict[str, _Part] = {}

    def mark(field: str, what: str) -> str:
        parts[text := f"Part{len(parts)}Mark"] = field, what
        return text

    def marked(field: str, message: Entry) -> Entry:
        message = message | {key: "Hm." for key in REASONING_KEYS if key in message}
        if message["content"].strip():
            message["content"] = mark(field, f"this {message['role']} message's content")
        if calls := message.get("tool_calls"):
            words = (mark(f"{field}.tool_calls[{i}]", "this call") for i in range(len(calls)))
            message["tool_calls"] = [
                call_entry(call["id"], call["function"]["name"], {"word": word})
                for call, word in zip(calls, words, strict=True)
            ]
        return message

    messages = [marked(f"chat.messages[{i}]", each) for i, each in enumerate(chat.messages)]
    tools = [
        tool_entry(TRIAL_NAME, mark("chat.tools", "the tools"), _SCHEMA) for _ in chat.tools[:1]
    ]
    return replace(chat, messages=messages, tools=tools), parts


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

    tools = [tool_entry(TRIAL_NAME, "Finds a word.", _SCHEMA)] if with_tools else []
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
