"""Turn a value in JSON's, Python's or Gemma's notation into JSON, while it arrives."""

import re
import sys
from dataclasses import dataclass

from tokenwire_server.core import limits
from tokenwire_server.formats.arguments.base import dumps
from tokenwire_server.formats.reader import Emit, Malformed, Reader, Reading
from tokenwire_server.formats.values.rules import PYTHON, Notation

_BARE_KEY = re.compile(r"""[^:={}(),"'<]{0,1024}""")
_WORD = re.compile(r"[\w.+-]{0,8192}")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"'": "'", "\n": ""} | {character: f"\\{character}" for character in '"\\/bfnrt'}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


@dataclass(frozen=True)
class LiteralReader:
    notation: Notation

    def read(self, reader: Reader, emit: Emit, depth: int = 0) -> Reading[None]:
        if depth > limits.JSON_DEPTH:
            raise Malformed
        yield from reader.skip_space()
        if (yield from reader.take("{")):
            yield from self.read_members(reader, emit, ":", "}", depth)
        elif (yield from reader.take("[")):
            yield from self._items(reader, emit, "]", depth)
        elif (yield from reader.take("(")):
            yield from self._items(reader, emit, ")", depth)
        elif not (yield from self._string(reader, emit)):
            if not (value := scalar((yield from reader.run(_WORD)))):
                raise Malformed
            emit(value)

    def read_members(
        self, reader: Reader, emit: Emit, colon: str, end: str, depth: int = 0
    ) -> Reading[None]:
        """Read an object from after its first bracket. Its keys need no quotes."""
        emit("{")
        comma = ""
        while (yield from _goes_on(reader, comma, end)):
            emit(comma)
            yield from reader.skip_space()
            if not (yield from self._string(reader, emit)):
                emit(dumps((yield from reader.run(_BARE_KEY)).rstrip()))
            yield from reader.expect(colon)
            emit(": ")
            yield from self.read(reader, emit, depth + 1)
            comma = ", "
        emit("}")

    def _items(self, reader: Reader, emit: Emit, end: str, depth: int) -> Reading[None]:
        emit("[")
        comma = ""
        while (yield from _goes_on(reader, comma, end)):
            emit(comma)
            yield from self.read(reader, emit, depth + 1)
            comma = ", "
        emit("]")

    def _string(self, reader: Reader, emit: Emit) -> Reading[bool]:
        for quote in self.notation.quotes:
            if (yield from reader.take(quote)):
                break
        else:
            return False
        emit('"')
        ends = (quote, "\\") if self.notation.escapes else (quote,)
        while (end := (yield from reader.until(ends, escaping(emit)))) != quote:
            if not end:
                raise Malformed
            emit((yield from _escape(reader)))
        emit('"')
        return True


PYTHON_READER = LiteralReader(PYTHON)  # This reads JSON too.


def scalar(word: str) -> str | None:
    """Return the JSON for a number, a boolean or null."""
    word = _CONSTANTS.get(word, word)
    return word if word in _CONSTANTS.values() or _NUMBER.fullmatch(word) else None


def escaping(emit: Emit) -> Emit:
    """Return an `Emit` for the inside of a JSON string."""
    return lambda text: emit(dumps(text)[1:-1])


def _goes_on(reader: Reader, comma: str, end: str) -> Reading[bool]:
    """Read what stands between two items, or after the last, where Python allows a comma."""
    if (yield from reader.accept(end)):
        return False
    yield from reader.expect(comma)
    return not (yield from reader.accept(end))


def _escape(reader: Reader) -> Reading[str]:
    """Return an escape as JSON writes it. As in Python, an unknown one keeps its backslash."""
    letter = yield from reader.peek()
    if letter not in _ESCAPES and letter not in _HEX_DIGITS:
        return "\\\\"
    reader.position += 1
    if letter in _ESCAPES:
        return _ESCAPES[letter]
    count = _HEX_DIGITS[letter]
    digits = yield from reader.run(re.compile(f"[0-9a-fA-F]{{0,{count}}}"))
    if len(digits) < count or (code := int(digits, 16)) > sys.maxunicode:
        raise Malformed
    return chr(code) if code > 0xFFFF else f"\\u{code:04x}"
