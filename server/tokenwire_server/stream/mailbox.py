"""Where the choices of an answer wait for their reader."""

import asyncio
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenwire_backends import Score
from tokenwire_server.stream.delta import Delta, merge

# Sizes are in characters, of up to 4 bytes. A message is closed once it has this many, and so stays
# below the 4 MiB that clients accept.
_MESSAGE_SIZE = 2**18
_TOKEN_SIZE = 4
_LOGPROB_SIZE = 128


@dataclass(slots=True)
class _Choice:
    deltas: deque[Delta] = field(default_factory=deque)
    tokens: int = 0
    has_news: bool = False  # Something beyond what is of the prompt.
    ended: bool = False


class Mailbox:
    """The writer never waits: while the reader is away, deltas merge into fewer, larger ones.

    It never holds more than one answer for each choice, which the context bounds.
    """

    def __init__(self, min_chunk_tokens: int = 1, choices: int = 1) -> None:
        self._min_tokens = min_chunk_tokens
        self._choices = [_Choice() for _ in range(choices)]
        self._due: dict[int, None] = {}  # The choices that have a message, in turn.
        self._error: Exception | None = None
        self._wake = asyncio.Event()

    def put_echo(self, text: str, choice: int = 0) -> None:
        """It goes out with the first tokens."""
        for start in range(0, len(text), _MESSAGE_SIZE):
            piece = text[start : start + _MESSAGE_SIZE]
            self._choices[choice].deltas.append(Delta([], piece, choice=choice))

    def put_prompt_scores(self, scores: Iterable[Score]) -> None:
        """They go out with the first tokens."""
        self._choices[0].deltas += (Delta([], "", prompt_scores=(score,)) for score in scores)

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
        self._wake.set()

    def nudge(self) -> None:
        """Wake a reader that is waiting, though there is nothing to take."""
        self._wake.set()

    def discard(self) -> None:
        for choice in self._choices:
            choice.deltas.clear()

    async def take(self) -> Delta | None:
        """All that one choice has, up to the size of a message; `None` after a `nudge`."""
        if not (self._due or self._error):
            self._wake.clear()
            await self._wake.wait()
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
            self._wake.set()


def _one_message(deltas: deque[Delta]) -> Delta:
    taken, size = [], 0
    while deltas and size < _MESSAGE_SIZE:
        taken.append(delta := deltas.popleft())
        size += _TOKEN_SIZE + len(delta.text) + len(delta.reasoning)
        size += sum(len(call.arguments) for call in delta.tool_calls)
        for score in (*delta.scores, *delta.prompt_scores):
            size += _LOGPROB_SIZE * (1 + len(score.best_ids))
    return merge(taken)
