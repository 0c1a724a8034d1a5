"""Read a block of tool calls."""

import json
from collections.abc import Mapping

from tokenwire_server.formats.arguments import plain_json
from tokenwire_server.formats.call_deltas import CallDeltas
from tokenwire_server.formats.calls import CallFormat
from tokenwire_server.formats.reader import Malformed, Reader, Reading
from tokenwire_server.schemas.outline import Outline

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters")
_IGNORED_KEYS = {"id", "type", "tool_call_id"}


class CallParser:
    def __init__(
        self,
        syntax: CallFormat,
        tools: Mapping[str, Outline],
        reader: Reader,
        deltas: CallDeltas,
    ) -> None:
        self._syntax, self._tools, self._reader, self._deltas = syntax, tools, reader, deltas

    def block(self, *, bare: bool, may_be_empty: bool) -> Reading[bool]:
        """Read a block from after its opener, and tell whether it was well formed.

        If it was not, the reader holds all of it that is not part of a released call.
        """
        try:
            yield from self._calls(bare, may_be_empty)
        except Malformed:
            self._deltas.withdraw()
            return False
        return True

    def _calls(self, bare: bool, may_be_empty: bool) -> Reading[None]:
        reader, syntax = self._reader, self._syntax
        yield from reader.expect(syntax.before)
        # A model that writes JSON may write a list or not, whatever it was taught.
        may_list = syntax.listed or (syntax.is_json and not bare)
        if may_list and (yield from reader.accept("[")):
            if not (may_be_empty and not bare and (yield from reader.accept("]"))):
                yield from self._list()
            self._commit()
        else:
            yield from self._series()
        yield from reader.accept(syntax.after)
        yield from reader.accept(syntax.closer)
        yield from reader.skip_space()
        if syntax.bare and syntax.is_json:
            yield from reader.accept(";")
        reader.cut()

    def _list(self) -> Reading[None]:
        """The calls of a list are released together."""
        reader = self._reader
        while True:
            yield from self._call()
            yield from reader.accept("" if self._syntax.is_json else self._syntax.tail)
            if not (yield from reader.accept(",")):
                yield from reader.expect("]")
                return

    def _series(self) -> Reading[None]:
        reader, syntax = self._reader, self._syntax
        heads = ("{",) if syntax.is_json else syntax.heads
        while True:
            yield from self._call()
            self._commit()
            yield from reader.accept("" if syntax.is_json else syntax.tail)
            reader.cut()
            if syntax.joint is None or not (yield from reader.sees(*heads)):
                return

    def _commit(self) -> None:
        self._deltas.commit()
        self._reader.cut()

    def _call(self) -> Reading[None]:
        reader, syntax = self._reader, self._syntax
        if syntax.is_json:
            yield from self._json_call()
            return
        name = (yield from reader.expect(*syntax.heads))["name"]
        self._open(name)
        yield from syntax.arguments.read(reader, self._tools[name], self._deltas.write)

    def _json_call(self) -> Reading[None]:
        """Such a call can stream only if its name comes before its arguments."""
        reader, deltas = self._reader, self._deltas
        if not (yield from reader.sees("{")):
            raise Malformed
        yield from reader.skip_space()
        start, head = reader.position, (yield from reader.match(*self._syntax.heads))
        known = head["name"] if head and head["name"] in self._tools else None
        if streams := known and (yield from reader.sees("{")):
            self._open(known)
            yield from reader.skip_space()
            yield from plain_json.read_brackets(reader, deltas.write)
        yield from plain_json.read_brackets(reader, depth=1 if head else 0)
        name, arguments = _name_and_arguments(reader.text[start : reader.position])
        if not streams:
            self._open(name)
            deltas.write(arguments)
        elif (name, arguments) != (known, deltas.arguments):
            raise Malformed

    def _open(self, name: str) -> None:
        if name not in self._tools:
            raise Malformed
        self._deltas.open(name)


def _name_and_arguments(call: str) -> tuple[str, str]:
    members = plain_json.members(call)
    names, arguments = (
        [members.pop(key) for key in keys if key in members]
        for keys in (_NAME_KEYS, _ARGUMENT_KEYS)
    )
    name, given = [*names, ""][0], [*arguments, "{}"][0]
    if len(names) > 1 or len(arguments) > 1 or members.keys() - _IGNORED_KEYS:
        raise Malformed
    if not (name.startswith('"') and given.startswith("{")):
        raise Malformed
    return json.loads(name), given
