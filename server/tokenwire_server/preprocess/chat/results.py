"""Pair each tool result with its call.

Most templates print no ids, so a model can tell only by its place which call a result answers.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import TypeAlias

from tokenwire_server.core.workers import raise_if_cancelled
from tokenwire_server.formats.arguments.base import dumps
from tokenwire_server.preprocess.chat.conversation import Conversation, Entry

# Any number of results may name one call, so a long call is named by its number and its start.
_MAX_LABEL_CHARACTERS = 256


@dataclass(frozen=True)
class _Call:
    number: int  # Its place among all the calls of the chat.
    message: int  # The index of the message that makes it.
    sent_id: str
    entry: Entry  # Its id is unique in the chat.

    @property
    def name(self) -> str:
        return str(self.entry["function"]["name"])

    @cached_property
    def label(self) -> str:
        text = f"{self.name}({dumps(self.entry['function']['arguments'])})"
        if len(text) > _MAX_LABEL_CHARACTERS:
            text = f"call {self.number + 1} of this chat, {text[:_MAX_LABEL_CHARACTERS]}...)"
        return f"The result of {text}: "


_Pair: TypeAlias = tuple[_Call | None, Entry]  # A result may answer no known call.


def results_in_order(chat: Conversation) -> Conversation:
    """Give each call an id of its own, and each result the id, tool and place of its call.

    A result is rewritten by what precedes it, so a later turn changes no earlier one.
    """
    return replace(chat, messages=_paired(chat.messages)) if chat.uses_tools else chat


def _paired(messages: Sequence[Entry]) -> list[Entry]:
    ids: set[str] = set()
    by_sent_id: dict[str, _Call] = {}
    waiting: list[
        _Call
    ] = []  # The calls of the last run of messages that made any, until answered.
    placed: list[list[Entry]] = []  # Each holds a message, and the results that follow it.
    latest = 0  # The index of the last message that made calls.
    for role, run in groupby(messages, lambda message: message["role"]):
        raise_if_cancelled()
        if role == "tool":
            pairs = _match(list(run), waiting, by_sent_id)
            placed.append([])
            for index, results in _placed(pairs, waiting, latest):
                placed[index] += results
            answered = {call.number for call, _ in pairs if call}
            waiting = [call for call in waiting if call.number not in answered]
            continue
        made: list[_Call] = []
        for message in run:
            if calls := [_numbered(c, len(placed), ids) for c in message.get("tool_calls") or ()]:
                made += calls
                latest = len(placed)
                message = message | {"tool_calls": [call.entry for call in calls]}
            placed.append([message])
        by_sent_id |= {call.sent_id: call for call in made if call.sent_id}
        waiting = made or waiting
    return [message for each in placed for message in each]


def _numbered(call: Entry, message: int, ids: set[str]) -> _Call:
    number, unique = len(ids), call["id"]
    if not unique or unique in ids:
        unique = f"call_{number}"
    while unique in ids:
        unique += "_"
    ids.add(unique)
    return _Call(number, message, call["id"], call | {"id": unique})


def _match(
    results: Sequence[Entry], waiting: Sequence[_Call], by_sent_id: Mapping[str, _Call]
) -> list[_Pair]:
    """A result answers the call with its id, or else the first of its tool, or else the first."""
    matched: dict[int, _Call] = {}

    def match_waiting(keys: Sequence[str | None], key_of: Callable[[_Call], str]) -> None:
        taken = {call.number for call in matched.values()}
        free: dict[str | None, list[_Call]] = {}
        for call in reversed(waiting):
            if call.number not in taken:
                free.setdefault(key_of(call), []).append(call)
        for place, key in enumerate(keys):
            if place not in matched and free.get(key):
                matched[place] = free[key].pop()

    ids = [result.get("tool_call_id") for result in results]
    match_waiting(ids, lambda call: call.sent_id)
    for place, sent_id in enumerate(ids):  # The call is an earlier one, or is answered twice.
        if sent_id and sent_id in by_sent_id:
            matched.setdefault(place, by_sent_id[sent_id])
    if len(matched) < len(results):
        match_waiting([result.get("name") for result in results], lambda call: call.name)
        match_waiting([""] * len(results), lambda _: "")
    return [(matched.get(place), result) for place, result in enumerate(results)]


def _placed(
    pairs: Sequence[_Pair], waiting: Sequence[_Call], latest: int
) -> Iterator[tuple[int, Iterator[Entry]]]:
    """Yield results with the index of the message that they follow, or -1 if they stay.

    A template gives results to the calls of the message before them. So if several messages in a
    row make calls, each but the `latest` gets its results at once.
    """
    calls = {index: list(own) for index, own in groupby(waiting, lambda call: call.message)}
    # Without a result of the latest message, the chat would end with a call.
    moves = any(call.message == latest for call, _ in pairs if call)
    earlier = {call.number for call in waiting if moves and call.message != latest}
    groups: dict[int, list[_Pair]] = {}
    for call, result in pairs:
        index = call.message if call and call.number in earlier else -1
        groups.setdefault(index, []).append((call, result))
    for index, group in groups.items():
        yield index, _ordered(group, calls.get(latest if index < 0 else index, ()))


def _ordered(pairs: Sequence[_Pair], waiting: Sequence[_Call]) -> Iterator[Entry]:
    """A result that its place would give to another call, such as a late one, names its own."""
    known = sorted(((call, r) for call, r in pairs if call), key=lambda pair: pair[0].number)
    for place, (call, result) in enumerate(known):
        result = result | {"name": result.get("name", call.name), "tool_call_id": call.entry["id"]}
        if call not in waiting[place : place + 1]:
            result["content"] = call.label + result["content"]
        yield result
    yield from (result for call, result in pairs if not call)
