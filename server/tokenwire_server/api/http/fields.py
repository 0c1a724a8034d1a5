"""Read a JSON body field by field. Null means unset, and what nobody reads is counted."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, Self, TypeVar, overload

import msgspec

from tokenwire.text_files import decode
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, invalid
from tokenwire_server.core.workers import raise_if_cancelled

T = TypeVar("T")

# These are the ranges of the proto's fields, on which the engines rely.
Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]

_NAMED_PATHS = 16


class Ignored(NamedTuple):
    null: int
    unused: int
    paths: list[str]  # These name the first few of the unused.


class Fields:
    """One object of a body. An error names a field by its path from the top."""

    def __init__(self, values: dict[str, Any], path: str, body: list["Fields"]) -> None:
        """`body` gathers each object that has been opened. A field leaves it as it is read."""
        self.path, self._values, self._body = path, values, body
        self._origins: dict[str, str] = {}  # A field that was moved keeps the path that it came by.
        body.append(self)

    @classmethod
    def of_body(cls, payload: bytes) -> Self:
        try:
            _check_value_count(text := decode(payload))
            values = msgspec.json.decode(text, type=dict[str, Any])
        except ValueError as error:
            message = f"the body is not a JSON object: {error}"
            raise CallError(Reason.MALFORMED_REQUEST, message) from error
        return cls(values, "", [])

    def __contains__(self, name: str) -> bool:
        return self._values.get(name) is not None

    def names(self) -> list[str]:
        return [name for name in self._values if name in self]

    def path_of(self, name: str) -> str:
        return self._origins.get(name) or (f"{self.path}.{name}" if self.path else name)

    def rename(self, name: str, *synonyms: str) -> None:
        """Let each of `synonyms` be read as `name`. Those that are set must agree."""
        for synonym in synonyms:
            if synonym in self:
                self._move(self, synonym, name)

    def flatten(self, name: str) -> None:
        """Let the fields of the object `name` be read as this object's own."""
        if isinstance(self.peek(name), dict):
            nested = self.object(name)
            self.adopt(nested, *nested.names())

    def adopt(self, holder: "Fields", *names: str) -> None:
        """Let these fields of `holder` be read as this object's own."""
        for name in names:
            raise_if_cancelled()
            if name in holder:
                self._move(holder, name, name)

    def discard(self, name: str, *values: object) -> bool:
        """Unset a field if it has one of `values`, and tell whether it had."""
        if found := name in self and self._values[name] in values:
            del self._values[name]
        return found

    def peek(self, name: str) -> object:
        return self._values.get(name)

    @overload
    def take(self, name: str, kind: type[T]) -> T | None: ...
    @overload
    def take(self, name: str, kind: object) -> Any: ...
    def take(self, name: str, kind: Any) -> Any:
        """Return a field's value, or `None`. As in vLLM, 5.0 and "5" both pass for 5."""
        if name not in self:
            return None
        try:
            return msgspec.convert(self._values.pop(name), kind, strict=False, str_keys=True)
        except msgspec.ValidationError as error:
            cause = str(error).replace("`$", f"`{name}").replace("Expected", "expected")
            raise invalid(self.path_of(name), cause) from error

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self.take(name, kind)) is None:
            raise invalid(self.path_of(name), "is required")
        return value

    def word(self, name: str, *words: str, default: str | None = None) -> str:
        """Return one of `words`. Without a default, the field is required."""
        if default is not None and name not in self:
            return default
        if (word := self.need(name, str)) not in words:
            raise self.unsupported(name, f"must be one of {', '.join(words)}, not {word!r}")
        return word

    def json(self, name: str) -> str | None:
        """Return a value as JSON text. A string is that already."""
        value = self.take(name, Any)
        return value if isinstance(value, str | None) else msgspec.json.encode(value).decode()

    def object(self, name: str) -> "Fields":
        """One that is unset is empty."""
        return Fields(self.take(name, dict) or {}, self.path_of(name), self._body)

    def objects(self, name: str, limit: int = limits.HTTP_BODY_VALUES) -> Iterator["Fields"]:
        items, path = self.take(name, list[dict[str, Any]]) or [], self.path_of(name)
        limits.check_size(path, items, limit)
        for index, item in enumerate(items):
            raise_if_cancelled()
            yield Fields(item, f"{path}[{index}]", self._body)

    def refuse(self, name: str, why: str, *neutral: Any) -> None:
        """Refuse a field that we cannot honour, unless it is empty, false or one of `neutral`."""
        if self.take(name, Any) not in (None, False, "", [], *neutral):
            raise self.unsupported(name, why)

    def unsupported(self, name: str, why: str) -> CallError:
        return CallError(Reason.UNSUPPORTED, why, field=self.path_of(name))

    def ignored(self) -> Ignored:
        """Count what is left of the whole body."""
        null, unused, paths = 0, 0, list[str]()
        for fields in self._body:
            for name, value in fields._values.items():
                null += value is None
                unused += value is not None
                if value is not None and unused <= _NAMED_PATHS:
                    paths.append(fields.path_of(name))
        return Ignored(null, unused, paths)

    def _move(self, holder: "Fields", old: str, new: str) -> None:
        value, path = holder._values.pop(old), holder.path_of(old)
        if new not in self:
            self._values[new], self._origins[new] = value, path
        elif _listed(value) != _listed(self._values[new]):
            raise invalid(path, f"disagrees with {self.path_of(new)}; send only one of them")


def _listed(value: object) -> object:
    """A field that takes several texts, such as `stop`, also takes one without the list."""
    return [value] if isinstance(value, str) else value


def _check_value_count(text: str) -> None:
    """Parsing millions of empty arrays would take 200 MB, and hold the GIL for most of a second."""
    if len(text) <= (limit := limits.HTTP_BODY_VALUES):
        return
    text = text.replace("\\\\", "").replace('\\"', "")
    if (count := text.count('"') // 2) <= limit:
        between_strings = "".join(text.split('"')[::2])
        count += between_strings.count("{") + between_strings.count("[")
    limits.check_count("body", count, limit, "objects, arrays and strings")
