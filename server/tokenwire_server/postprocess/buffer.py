"""The output buffer, where the choices of an answer wait for their reader."""

import asyncio
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenwire_backends import TokenLogprob
from tokenwire_server.core.types import Delta, merge

# Sizes are in characters, of up to 4 bytes. A message is closed once it has this many, and so stays
# below the 4 MiB that clients accept.
_MESSAGE_SIZE = 2**18
_TOKEN_SIZE = 4
_LOGPROB_SIZE = 128


@dataclass(slots=True)
class _Choice:
    deltas: deque[Delta] = field(default_factory=deque)
    tokens: int = 0
    has_news: bool = False  # It holds more than the echo and the prompt's logprobs.
    ended: bool = False


class OutputBuffer:
    """The writer never waits: while the reader is away, deltas merge into fewer, larger ones.

    It never holds more than one answer for each choice, which the context bounds.
    """

    def __init__(self, min_chunk_tokens: int = 1, choices: int = 1) -> None:
        self._min_tokens = min_chunk_tokens
        self._choices = [_Choice() for _ in range(choices)]
        self._due: dict[int, None] = {}  # These choices have a chunk ready, and take turns.
        self._error: Exception | None = None
        self._woken = asyncio.Event()

    def put_echo(self, text: str, choice: int = 0) -> None:
        """Hold the prompt's text until the first tokens go out."""
        for start in range(0, len(text), _MESSAGE_SIZE):
            piece = text[start : start + _MESSAGE_SIZE]
            self._choices[choice].deltas.append(Delta([], piece, choice=choice))

    def put_prompt_logprobs(self, logprobs: Iterable[TokenLogprob]) -> None:
        """Hold the prompt's logprobs until the first tokens go out."""
        self._choices[0].deltas += (Delta([], "", prompt_logprobs=(each,)) for each in logprobs)

    def put(self, delta: Delta) -> None:
        choice = self._choices[delta.choice]
        choice.deltas.append(delta)
        choice.tokens += delta.token_count
        choice.has_news, choice.ended = True, delta.ending is not None
        self._check_due(delta.choice)

    def fail(self, error: Exception) -> None:
        """Have `take` raise `error` once the reader has had all that came before it."""
        self._error = self._error or error
        for index in range(len(self._choices)):
            self._check_due(index)
        self._woken.set()

    def wake(self) -> None:
        """Wake a reader that is waiting, though there is nothing to take."""
        self._woken.set()

    def discard(self) -> None:
        for choice in self._choices:
            choice.deltas.clear()

    async def take(self) -> Delta | None:
        """Return what one choice holds, up to the size of a message, or `None` after `wake`."""
        if not (self._due or self._error):
            self._woken.clear()
            await self._woken.wait()
        if not self._due:
            if self._error:
                raise self._error
            return None
        index = next(iter(self._due))
        del self._due[index]
        choice = self._choices[index]
        delta = choice.deltas.popleft() if len(choice.deltas) == 1 else _one_message(choice.deltas)
        choice.tokens -= delta.token_count
        choice.has_news = bool(choice.deltas)
        self._check_due(index)
        return delta

    def _check_due(self, index: int) -> None:
        choice = self._choices[index]
        # A text backend can add characters without completing a token.
        enough = max(choice.tokens, 1) >= self._min_tokens
        if choice.has_news and (enough or choice.ended or self._error):
            self._due[index] = None
            self._woken.set()


def _one_message(deltas: deque[Delta]) -> Delta:
    taken, size = [], 0
    while deltas and size < _MESSAGE_SIZE:
        taken.append(delta := deltas.popleft())
        size += _TOKEN_SIZE + len(delta.text) + len(delta.reasoning)
        size += sum(len(call.arguments) for call in delta.tool_calls)
        for logprob in (*delta.logprobs, *delta.prompt_logprobs):
            size += _LOGPROB_SIZE * (1 + len(logprob.best_ids))
    return merge(taken)
