"""Pair each tool result with its call.

Most templates print no ids, so a model can tell only by its place which call a result answers.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from tokenwire_server.core.workers import checkpoint
from tokenwire_server.formats.arguments.base import dumps
from tokenwire_server.preprocess.chat.conversation import Conversation, Entry

# Any number of results may name one call, so a long call is named by its number and its start.
_MAX_LABEL_CHARACTERS = 256


@dataclass(frozen=True)
class _Call:
    number: int  # Its place among all the calls of the chat.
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


def results_in_order(chat: Conversation) -> Conversation:
    """Give each call an id of its own, and each result the id, tool and place of its call.

    A message is rewritten by what precedes it, so a later turn changes no earlier one.
    """
    return replace(chat, messages=list(_paired(chat.messages)))


def _paired(messages: Sequence[Entry]) -> Iterator[Entry]:
    ids: set[str] = set()
    by_sent_id: dict[str, _Call] = {}
    waiting: list[_Call] = []  # The calls of the last message that made any, until answered.
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        checkpoint()
        if are_results:
            pairs = _match(list(run), waiting, by_sent_id)
            yield from _ordered(pairs, waiting)
            answered = {call.number for call, _ in pairs if call}
            waiting = [call for call in waiting if call.number not in answered]
            continue
        for message in run:
            if calls := message.get("tool_calls"):
                waiting = [_numbered(call, ids) for call in calls]
                by_sent_id |= {call.sent_id: call for call in waiting if call.sent_id}
                message = message | {"tool_calls": [call.entry for call in waiting]}
            yield message


def _numbered(call: Entry, ids: set[str]) -> _Call:
    number, unique = len(ids), call["id"]
    if not unique or unique in ids:
        unique = f"call_{number}"
    while unique in ids:
        unique += "_"
    ids.add(unique)
    return _Call(number, call["id"], call | {"id": unique})


def _match(
    results: Sequence[Entry], waiting: Sequence[_Call], by_sent_id: Mapping[str, _Call]
) -> list[tuple[_Call | None, Entry]]:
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


def _ordered(
    pairs: Sequence[tuple[_Call | None, Entry]], waiting: Sequence[_Call]
) -> Iterator[Entry]:
    """A result that its place would give to another call, such as a late one, names its own."""
    known = sorted(((call, r) for call, r in pairs if call), key=lambda pair: pair[0].number)
    for place, (call, result) in enumerate(known):
        result = result | {"name": result.get("name", call.name), "tool_call_id": call.entry["id"]}
        if call not in waiting[place : place + 1]:
            result["content"] = call.label + result["content"]
        yield result
    yield from (result for call, result in pairs if not call)
