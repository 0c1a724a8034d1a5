"""Release an answer's calls, either whole or while their arguments are being written."""

import base64
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenwire_server.core.types import ToolCall

_ID_CHARACTERS = 9  # Mistral's templates take no other length.


@dataclass
class _Draft:
    name: str
    parts: list[str] = field(default_factory=list)
    length: int = 0
    sent: int | None = None  # This many parts have gone out, unless the call has not begun to.


class CallDeltas:
    """A call is a draft until it is known to be well formed. One that is not is withdrawn."""

    def __init__(self, id_seed: str, stream_from: float, emit: Callable[[ToolCall], None]) -> None:
        self._id_seed, self._stream_from, self._emit = id_seed, stream_from, emit
        self._drafts: list[_Draft] = []
        self._count = 0  # This is the index of the first draft.
        self._settled = 0  # This many drafts have gone out whole.

    @property
    def arguments(self) -> str:
        return "".join(self._drafts[-1].parts)

    def open(self, name: str) -> None:
        self._drafts.append(_Draft(name))
        self.write("")

    def write(self, text: str) -> None:
        draft = self._drafts[-1]
        if text:
            draft.parts.append(text)
            draft.length += len(text)
        if draft.length >= self._stream_from:
            self._send()

    def commit(self) -> None:
        self._send()
        self._forget(len(self._drafts))

    def withdraw(self) -> None:
        begun = sum(draft.sent is not None for draft in self._drafts)
        for index in range(self._count, self._count + begun):
            self._emit(ToolCall(index, withdrawn=True))
        self._forget(begun)

    def _send(self) -> None:
        for place in range(self._settled, len(self._drafts)):
            draft, index = self._drafts[place], self._count + place
            arguments = "".join(draft.parts[draft.sent or 0 :])
            if draft.sent is None:
                self._emit(ToolCall(index, self._id(index), draft.name, arguments))
            elif arguments:
                self._emit(ToolCall(index, arguments=arguments))
            draft.sent, self._settled = len(draft.parts), place

    def _forget(self, sent: int) -> None:
        self._count, self._drafts, self._settled = self._count + sent, [], 0

    def _id(self, index: int) -> str:
        digest = hashlib.sha256(f"{self._id_seed} {index}".encode()).digest()
        return base64.b32encode(digest)[:_ID_CHARACTERS].decode().lower()
