"""Cut an answer into blocks of reasoning, text and calls, for the APIs that stream it so."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from tokenwire_server.api.http.replies import OUT_OF_ROOM, Json, Reply, named_event
from tokenwire_server.core.types import Chunk, Delta, Ending, FinishReason, Request, ToolCall, Usage


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass
class Block:
    kind: Kind
    index: int
    call: ToolCall = field(default_factory=ToolCall)  # This is the first delta of a call.
    parts: list[str] = field(default_factory=list)
    cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockReply(Reply):
    """One block is open at a time. A subclass gives the events for each step in its life."""

    ending: Ending  # It is set by the last delta.

    def __init__(self, request: Request, *, shows_reasoning: bool) -> None:
        self.blocks: list[Block] = []
        self._open: Block | None = None
        self._held: list[tuple[Kind, str]] = []
        self._shows_reasoning = shows_reasoning
        self._calls_are_whole = request.output.stream_tool_calls is False

    def events(self, chunk: Chunk) -> bytes:
        first = self._began(chunk.usage) if chunk.start else ()
        return b"".join(map(named_event, (*first, *self._feed(chunk.delta))))

    def whole(self, choices: Sequence[Delta], usage: Usage) -> Json:
        for _ in self._feed(choices[0]):
            pass
        return self._finished(usage)

    @abstractmethod
    def _began(self, usage: Usage) -> Iterator[Json]: ...

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _written(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _finished(self, usage: Usage) -> Json:
        """Return the whole answer, once every block has closed."""

    def _feed(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning and self._shows_reasoning:
            self._held.append((Kind.REASONING, delta.reasoning))
        if delta.text:
            self._held.append((Kind.TEXT, delta.text))
        # A call that streams may go on, and its block could not be opened again.
        if not (self._open and self._open.kind is Kind.CALL):
            yield from self._release_held()
        for call in delta.tool_calls:
            yield from self._feed_call(call)
        if delta.ending:
            yield from self._end(delta.ending)

    def _feed_call(self, call: ToolCall) -> Iterator[Json]:
        if call.name:
            yield from self._release_held()
            yield from self._open_block(Kind.CALL, call)
        if self._open:
            self._open.cut_short = call.withdrawn
            yield from self._write(call.arguments)
        if call.withdrawn or self._calls_are_whole:
            yield from self._close_block()

    def _end(self, ending: Ending) -> Iterator[Json]:
        # To these APIs, a call is left unfinished only by a limit on length.
        lost_a_call = any(block.cut_short for block in self.blocks)
        is_cut = ending.reason in OUT_OF_ROOM
        self.ending = Ending(FinishReason.MAX_TOKENS) if lost_a_call and not is_cut else ending
        yield from self._release_held()
        if not self.blocks:
            yield from self._open_block(Kind.TEXT)
        if self._open and self._open.kind is not Kind.CALL:
            self._open.cut_short = is_cut
        yield from self._close_block()

    def _release_held(self) -> Iterator[Json]:
        for kind, text in self._held:
            if not (self._open and self._open.kind is kind):
                yield from self._open_block(kind)
            yield from self._write(text)
        self._held.clear()

    def _open_block(self, kind: Kind, call: ToolCall | None = None) -> Iterator[Json]:
        yield from self._close_block()
        self._open = Block(kind, len(self.blocks), call or ToolCall())
        self.blocks.append(self._open)
        yield from self._opened(self._open)

    def _write(self, text: str) -> Iterator[Json]:
        if self._open and text:
            self._open.parts.append(text)
            yield from self._written(self._open, text)

    def _close_block(self) -> Iterator[Json]:
        if block := self._open:
            self._open = None
            yield from self._closed(block)
