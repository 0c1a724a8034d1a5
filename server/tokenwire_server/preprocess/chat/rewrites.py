"""Rewrite a conversation for a template that would drop or refuse a part of it.

Each rewrite leaves a conversation that lacks that part as it is, and changes no entry in place.
Those for calls and results rely on the ids and the order that `results_in_order` gives them.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import wraps
from itertools import groupby
from string import Template
from typing import TypeAlias

from tokenwire_server.formats.arguments.base import dumps
from tokenwire_server.formats.calls import CallFormat
from tokenwire_server.preprocess.chat.conversation import (
    INSTRUCTION_ROLES,
    REASONING_KEYS,
    Conversation,
    Entry,
    opening_length,
)
from tokenwire_server.schemas.outline import Outline

Rewrite: TypeAlias = Callable[[Conversation], Conversation]

_INSTRUCTIONS = """\
You compose function calls. Given a question and some functions, make the call or calls that \
answer it. If no function fits, or the question lacks an argument that is required, say so instead.

These are the tools that you can use:
<tools>{tools}</tools>

Write a call in one of these forms, with the values from the question and no other text:
{forms}"""
# This is in words, since a small model copies a tag into its answer.
_RESULT = "The function returned: "
# Without it, a small model that has just seen a call writes the same one again.
_ASK_FOR_WORDS = "\nNow answer my question in a plain sentence."
_UNNAMED = "the assistant"
_MISTRAL_ID = re.compile("[a-zA-Z0-9]{9}")


def _of_messages(rewrite: Callable[[Sequence[Entry]], Iterator[Entry]]) -> Rewrite:
    return wraps(rewrite)(lambda chat: replace(chat, messages=list(rewrite(chat.messages))))


# Instructions


@_of_messages
def developer_as_system(messages: Sequence[Entry]) -> Iterator[Entry]:
    return (m | {"role": "system"} if m["role"] == "developer" else m for m in messages)


@_of_messages
def one_opening_message(messages: Sequence[Entry]) -> Iterator[Entry]:
    opening = opening_length(messages)
    if opening:
        yield messages[0] | {"content": _joined(messages[:opening])}
    yield from messages[opening:]


@_of_messages
def later_instructions_as_user(messages: Sequence[Entry]) -> Iterator[Entry]:
    opening = opening_length(messages)
    yield from messages[:opening]
    yield from _instructions_as_user(messages[opening:])


@_of_messages
def later_instructions_first(messages: Sequence[Entry]) -> Iterator[Entry]:
    if len(instructions := [m for m in messages if _instructs(m)]) > opening_length(messages):
        messages = [
            instructions[0] | {"content": _joined(instructions)},
            *(message for message in messages if not _instructs(message)),
        ]
    yield from messages


@_of_messages
def instructions_in_last_question(messages: Sequence[Entry]) -> Iterator[Entry]:
    """Mistral Nemo's template puts them there itself, but only if that is the last message."""
    opening = opening_length(messages)
    last = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
    if 0 < opening <= last < len(messages) - 1:
        question = messages[last] | {"content": _joined([*messages[:opening], messages[last]])}
        messages = [*messages[opening:last], question, *messages[last + 1 :]]
    yield from messages


@_of_messages
def instructions_as_user(messages: Sequence[Entry]) -> Iterator[Entry]:
    return _instructions_as_user(messages)


def _instructions_as_user(messages: Sequence[Entry]) -> Iterator[Entry]:
    """Instructions join the user's messages beside them, so that the roles still alternate."""
    for _, group in groupby(messages, lambda m: _instructs(m) or m["role"] == "user"):
        if any(map(_instructs, run := list(group))):
            run = [run[-1] | {"role": "user", "content": _joined(run)}]
        yield from run


def _instructs(message: Entry) -> bool:
    return message["role"] in INSTRUCTION_ROLES


def _joined(messages: Sequence[Entry]) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])


# Speakers


def names_in_text(roles: Collection[str]) -> Rewrite:
    """Tell who speaks, for the roles whose `name` a template does not print."""

    def told(messages: Sequence[Entry]) -> Iterator[Entry]:
        assistants = {m.get("name") for m in messages if m["role"] == "assistant"}
        if "assistant" in roles and len(assistants) > 1:  # A lone assistant is the model itself.
            messages = _with_answers_announced(messages)
        for message in messages:
            if message["role"] in roles and "name" in message:
                message = dict(message)
                label = f"{message.pop('name')}:"
                if message["role"] != "assistant" and not message["content"].startswith(label):
                    message["content"] = f"{label} {message['content']}"
            yield message

    return _of_messages(told)


def _with_answers_announced(messages: Sequence[Entry]) -> list[Entry]:
    """Name each new assistant at the end of the message before its own.

    A model that found a name at the start of its earlier answers would begin the next with it.
    """
    announced: list[Entry] = []
    speaker = _UNNAMED
    for are_answers, group in groupby(messages, lambda message: message["role"] == "assistant"):
        run = list(group)
        names = [message.get("name", _UNNAMED) for message in run]
        if are_answers and {*names} != {speaker}:
            # A system message would displace the template's default one.
            before = announced.pop() if announced else {"role": "user", "content": ""}
            note = {"content": f"(Next to speak: {', then '.join(names)}.)"}
            announced.append(before | {"content": _joined([before, note])})
            speaker = names[-1]
        announced += run
    return announced


# The model's own messages, as a template takes them


@_of_messages
def empty_reasoning(messages: Sequence[Entry]) -> Iterator[Entry]:
    empty = dict.fromkeys(REASONING_KEYS, "")
    return (empty | m if m["role"] == "assistant" else m for m in messages)


@_of_messages
def arguments_as_text(messages: Sequence[Entry]) -> Iterator[Entry]:
    def as_text(call: Entry) -> Entry:
        function = call["function"]
        return call | {"function": function | {"arguments": dumps(function["arguments"])}}

    for message in messages:
        calls = message.get("tool_calls")
        yield message | {"tool_calls": list(map(as_text, calls))} if calls else message


@_of_messages
def null_beside_calls(messages: Sequence[Entry]) -> Iterator[Entry]:
    return (m | {"content": m["content"] or None} if "tool_calls" in m else m for m in messages)


@_of_messages
def nine_character_ids(messages: Sequence[Entry]) -> Iterator[Entry]:
    def short(call: Entry, index: int) -> str:
        digest = hashlib.sha256(f"{index} {call['id']!a}".encode()).hexdigest()
        return str(call["id"]) if _MISTRAL_ID.fullmatch(call["id"]) else digest[:9]

    return _with_ids(messages, short)


def ids_of_the_form(pattern: str) -> Rewrite:
    def new_id(call: Entry, index: int) -> str:
        return Template(pattern).substitute(name=call["function"]["name"], index=index)

    return _of_messages(lambda messages: _with_ids(messages, new_id))


def _with_ids(messages: Sequence[Entry], new_id: Callable[[Entry, int], str]) -> Iterator[Entry]:
    ids: dict[str, str] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            ids |= {call["id"]: new_id(call, index) for index, call in enumerate(calls, len(ids))}
            message = message | {"tool_calls": [call | {"id": ids[call["id"]]} for call in calls]}
        elif message.get("tool_call_id") in ids:
            message = message | {"tool_call_id": ids[message["tool_call_id"]]}
        yield message


@_of_messages
def one_call_at_a_time(messages: Sequence[Entry]) -> Iterator[Entry]:
    """Give each call a message of its own, followed by its result."""
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        for index, call in enumerate(calls):
            first = message if index == 0 else {"role": "assistant", "content": ""}
            yield first | {"tool_calls": [call]}
            while place < len(messages) and messages[place].get("tool_call_id") == call["id"]:
                yield messages[place]
                place += 1


@_of_messages
def text_before_calls(messages: Sequence[Entry]) -> Iterator[Entry]:
    for message in messages:
        if "tool_calls" in message and message["content"]:
            yield {"role": "assistant", "content": message["content"]}
            message = message | {"content": ""}
        yield message


@_of_messages
def one_text_in_a_turn(messages: Sequence[Entry]) -> Iterator[Entry]:
    """Join the texts beside a turn's calls with its last text, or else put them before them."""
    for _, group in groupby(messages, lambda message: message["role"] in ("assistant", "tool")):
        turn = list(group)
        if texts := [m for m in turn if "tool_calls" in m and m["content"]]:
            turn = [m | {"content": ""} if "tool_calls" in m else m for m in turn]
            if turn[-1]["role"] == "assistant" and "tool_calls" not in turn[-1]:
                turn[-1] = turn[-1] | {"content": _joined([*texts, turn[-1]])}
            else:
                turn.insert(0, {"role": "assistant", "content": _joined(texts)})
        yield from turn


# Tools, calls and results, spelled out


def calls_as_text(syntax: CallFormat) -> Rewrite:
    def spelled(message: Entry) -> Entry:
        if not (calls := message.get("tool_calls")):
            return message
        # A format takes JSON's own types, and marked or disguised texts are subclasses of `str`.
        written = syntax.write(json.loads(dumps([call["function"] for call in calls])))
        thought = {key: message[key] for key in REASONING_KEYS if key in message}
        return {"role": "assistant", "content": message["content"] + written, **thought}

    return _of_messages(lambda messages: map(spelled, messages))


def results_as_user(chat: Conversation) -> Conversation:
    messages: list[Entry] = []
    for are_results, group in groupby(chat.messages, lambda message: message["role"] == "tool"):
        if are_results:
            content = "\n".join(_RESULT + message["content"] for message in group)
            messages.append({"role": "user", "content": content})
        else:
            messages += group
    if chat.messages[-1]["role"] == "tool" and not chat.tools:
        messages[-1]["content"] += _ASK_FOR_WORDS
    return replace(chat, messages=messages)


def tools_as_instructions(syntax: CallFormat) -> Rewrite:
    def rewrite(chat: Conversation) -> Conversation:
        if not chat.tools:
            return chat
        tools = dumps(chat.tools)
        forms = (syntax.write([_blank_call(tool["function"])]) for tool in json.loads(tools))
        text = _INSTRUCTIONS.format(tools=tools, forms="\n".join(forms))
        first, *rest = chat.messages
        if first["role"] == "system":
            return replace(
                chat, messages=[first | {"content": f"{first['content']}\n\n{text}"}, *rest]
            )
        return replace(chat, messages=[{"role": "system", "content": text}, first, *rest])

    return rewrite


def _blank_call(function: Entry) -> Entry:
    """A small model copies the names in an example, so each example is of a real tool."""
    arguments = Outline.of("chat.tools", function["parameters"]).blank()
    return {"name": function["name"], "arguments": arguments}


def without_tools(chat: Conversation) -> Conversation:
    return replace(chat, tools=())
