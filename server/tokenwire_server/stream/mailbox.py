"""Where an answer waits for its reader."""

import asyncio
from collections import deque

from tokenwire_server.stream.answer import Delta

# At 4 bytes a character and 5 an id, a message stays far below the 4 MiB that clients accept.
_MESSAGE_CHARACTERS = 2**18
_MESSAGE_TOKENS = 2**16


class Mailbox:
    """The writer never waits: while the reader is away, deltas merge into fewer, larger ones.

    It never holds more than one answer, which the context bounds.
    """

    def __init__(self, min_chunk_tokens: int = 1) -> None:
        self._min_tokens = min_chunk_tokens
        self._deltas: deque[Delta] = deque()
        self._tokens = 0
        self._has_news = False  # Something beyond the text of `put_text`.
        self._closed = False
        self._error: Exception | None = None
        self._ready = asyncio.Event()

    def put_text(self, text: str) -> None:
        """Add text that no token released. It goes out with the first tokens."""
        for start in range(0, len(text), _MESSAGE_CHARACTERS):
            self._deltas.append(Delta([], text[start : start + _MESSAGE_CHARACTERS]))

    def put(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._tokens += delta.token_count
        self._has_news = True
        self._closed = delta.ending is not None
        self._update()

    def fail(self, error: Exception) -> None:
        """Have `take` raise `error` once the reader has had all that came before it."""
        self._error = error
        self._closed = True
        self._update()

    def nudge(self) -> None:
        """Wake a reader that is waiting, though there is nothing to take."""
        self._ready.set()

    def discard(self) -> None:
        self._deltas.clear()

    async def take(self) -> Delta | None:
        """All that has arrived, up to the size of one message; `None` after a `nudge`."""
        await self._ready.wait()
        if not self._is_due():
            self._ready.clear()
            return None
        if self._error and not self._has_news:
            raise self._error
        taken = [self._deltas.popleft()]
        characters = len(taken[0].text)
        while self._deltas and characters < _MESSAGE_CHARACTERS and len(taken) < _MESSAGE_TOKENS:
            taken.append(self._deltas.popleft())
            characters += len(taken[-1].text)
        merged = taken[0] if len(taken) == 1 else _merge(taken)
        self._tokens -= merged.token_count
        self._has_news = bool(self._deltas)
        self._update()
        return merged

    def _is_due(self) -> bool:
        # A text backend can add characters without completing a token.
        return self._closed or (self._has_news and max(self._tokens, 1) >= self._min_tokens)

    def _update(self) -> None:
        if self._is_due():
            self._ready.set()
        else:
            self._ready.clear()


def _merge(deltas: list[Delta]) -> Delta:
    token_ids = [token for delta in deltas for token in delta.token_ids]
    text = "".join(delta.text for delta in deltas)
    return Delta(token_ids, text, deltas[-1].ending, sum(d.tokens_without_ids for d in deltas))
