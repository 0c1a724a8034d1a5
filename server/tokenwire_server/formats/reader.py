"""Read text that arrives in pieces, for parsers that are written as generators.

A method that needs more text yields, and goes on from there once more has arrived. So a parser
reads like one for a whole text, and its result never depends on how that text was cut.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Emit: TypeAlias = Callable[[str], None]

_MAX_HELD_CHARACTERS = 2**19  # The characters that one token releases must fit in one message.
_SPACE = re.compile(r"\s{0,256}")
# A pattern names these as `$name` and so on.
PLACEHOLDERS = {
    "name": re.compile(r"[\w.-]{0,128}"),
    "key": re.compile(r'[^<>"\n]{0,256}'),
    "id": re.compile(r"[\w.:-]{0,256}"),
    "index": re.compile(r"\d{0,8}"),
    "type": re.compile(r"\w{0,32}"),
}
# Whitespace is free around each atom: a placeholder, a bracket, a tag or a word.
_ATOM = re.compile(r"\$[a-z]+|<[^<>$\s]*>?|[{}:,]|[^<$\s{}:,]+")


class Malformed(Exception):
    """What has been read is not what it began as."""


class Reader:
    """A reader that holds all that has been read since the last `cut`."""

    def __init__(self) -> None:
        self.text, self.position, self.ended = "", 0, False
        self.is_tentative = False  # While this is set, nothing is cut, so the parser can go back.
        self._cut = 0
        self._token_starts: set[int] = set()

    def append(self, text: str, *, last: bool, marker: str = "") -> None:
        """`marker` is the end of `text`, if the model wrote that as one token."""
        self.text, self.ended = self.text + text, last
        if marker:
            self._token_starts.add(self._cut + len(self.text) - len(marker))

    def is_token(self, position: int) -> bool:
        return self._cut + position in self._token_starts

    def cut(self) -> str:
        """Return what has been read, and forget it."""
        if self.is_tentative:
            return ""
        read, self.text = self.text[: self.position], self.text[self.position :]
        self._cut, self.position = self._cut + self.position, 0
        return read

    def wait(self) -> Reading[bool]:
        """Wait for more text, or return False if there will be none."""
        if self.position > _MAX_HELD_CHARACTERS:
            raise Malformed
        if self.ended:
            return False
        yield
        return True

    def peek(self) -> Reading[str]:
        """Return the next character, or an empty string at the end."""
        while self.position == len(self.text) and (yield from self.wait()):
            pass
        return self.text[self.position : self.position + 1]

    def take(self, literal: str) -> Reading[bool]:
        """Read `literal` if exactly that comes next."""
        while (ahead := self.text[self.position : self.position + len(literal)]) != literal:
            if not (literal.startswith(ahead) and (yield from self.wait())):
                return False
        self.position += len(literal)
        return True

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read the longest run of some characters. The pattern must match an empty text too."""
        while True:
            found = characters.match(self.text, self.position)
            assert found
            if found.end() < len(self.text) or not (yield from self.wait()):
                self.position = found.end()
                return found[0]

    def skip_space(self) -> Reading[str]:
        return (yield from self.run(_SPACE))

    def match(self, *patterns: str) -> Reading[dict[str, str] | None]:
        """Read the first pattern that comes next, and return its placeholders' values.

        Whitespace need not be as in the pattern, and none is read after it.
        """
        start = self.position
        for pattern in patterns:
            if (values := (yield from self._atoms(pattern))) is not None:
                return values
            self.position = start
        return None

    def accept(self, *patterns: str) -> Reading[bool]:
        return (yield from self.match(*patterns)) is not None

    def expect(self, *patterns: str) -> Reading[dict[str, str]]:
        if (values := (yield from self.match(*patterns))) is None:
            raise Malformed
        return values

    def sees(self, *patterns: str) -> Reading[bool]:
        """Tell whether one of the patterns comes next, and leave it unread."""
        start = self.position
        found = yield from self.accept(*patterns)
        self.position = start
        return found

    def until(self, ends: tuple[str, ...], emit: Emit) -> Reading[str]:
        """Emit text as soon as it cannot be part of one of `ends`, and read the first of those.

        Return that one, or an empty string if the text has none. `emit` may call `cut`.
        """
        whole, whole_or_begun = _searches(ends)
        while True:
            found = (whole if self.ended else whole_or_begun).search(self.text, self.position)
            start, self.position = self.position, found.start() if found else len(self.text)
            emit(self.text[start : self.position])
            if found and found["whole"]:
                self.position += len(found[0])
                return found[0]
            if not (yield from self.wait()):
                return ""

    def _atoms(self, pattern: str) -> Reading[dict[str, str] | None]:
        values = {}
        for atom in _atoms(pattern):
            yield from self.skip_space()
            if atom.startswith("$"):
                values[atom[1:]] = yield from self.run(PLACEHOLDERS[atom[1:]])
            elif not (yield from self.take(atom)):
                return None
        return values


def loosely(pattern: str) -> str:
    """Return a regular expression for about what `Reader.match` takes for a pattern."""
    atoms = (PLACEHOLDERS[a[1:]].pattern if a[0] == "$" else re.escape(a) for a in _atoms(pattern))
    return r"\s*".join(atoms)


@cache
def _atoms(pattern: str) -> list[str]:
    return _ATOM.findall(pattern)


@cache
def _searches(ends: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """The start of an end comes first, since a longer one may yet match in a shorter's place."""
    begun = {end[:length] for end in ends for length in range(1, len(end))}
    whole = f"(?P<whole>{_longest_of(ends)})"
    return re.compile(whole), re.compile(rf"(?:{_longest_of(begun)})\Z|{whole}")


def _longest_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def ignore(text: str) -> None:
    """This is the `Emit` for text that only needs to be passed."""
