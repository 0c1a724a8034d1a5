"""Tell an answer's reasoning, text and tool calls apart, while it arrives."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

from tokenwire_server.core.types import ToolCall
from tokenwire_server.formats.call_deltas import CallDeltas
from tokenwire_server.formats.call_parser import CallParser
from tokenwire_server.formats.output import OutputFormat
from tokenwire_server.formats.reader import Malformed, Reader, Reading
from tokenwire_server.formats.thinking import ThinkingFormat


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


Piece: TypeAlias = str | Reasoning | ToolCall


class AnswerParser:
    """The joined pieces never depend on how the text was cut.

    A call that is malformed, cut short or of an unknown tool comes back as the text that it was.
    """

    def __init__(self, output: OutputFormat, id_seed: str) -> None:
        """The ids of the answer's calls derive from `id_seed`."""
        self._output, self._id_seed, self._reader = output, id_seed, Reader()
        self._released: list[Piece] = []
        self._has_thought = self._is_cut = False
        deltas = CallDeltas(id_seed, output.stream_from, self._released.append)
        self._calls = output.calls and CallParser(output.calls, output.tools, self._reader, deltas)
        self._reading = self._constrained_answer() if output.verbatim else self._answer()

    def feed(self, text: str, *, last: bool, is_cut: bool = False, marker: str = "") -> list[Piece]:
        """Return what the text released. `marker` is its end, if that was one token.

        `is_cut` tells that a limit made this text the last, and not the model.
        """
        self._is_cut = is_cut
        self._reader.append(text, last=last, marker=marker)
        next(self._reading, None)
        released = [*self._released]
        self._released.clear()
        return released

    def _answer(self) -> Reading[None]:
        reader, thinking, calls = self._reader, self._output.thinking, self._output.calls
        openers = [each for each in (calls.opener, calls.inner_opener) if each] if calls else []
        closers = thinking.text_closers if thinking else ()
        ends = (*self._after_newlines(openers, most=2), *closers)
        if thinking and thinking.in_block:
            yield from self._thought(thinking)
        if not (thinking and thinking.in_text):
            yield from self._message_start(may_think=bool(thinking and thinking.may_open))
        while end := (yield from reader.until(ends, self._emit_text)):
            if thinking and end in closers:
                reader.cut()
                yield from self._gap(thinking)
                yield from self._message_start(may_think=True)
            elif (yield from self._opened_block(end)):
                yield from self._message_start(may_think=False)

    def _constrained_answer(self) -> Reading[None]:
        """The grammar allows a thinking block, and then either calls or the text."""
        reader, thinking, calls = self._reader, self._output.thinking, self._output.calls
        if thinking and (
            thinking.in_block or (thinking.may_open and (yield from self._takes(thinking.opener)))
        ):
            yield from self._thought(thinking)
        lead = thinking.before_calls if thinking else ""
        while calls and self._calls and (yield from self._takes(lead + calls.opener)):
            if not (yield from self._calls.block(bare=False, may_be_empty=False)):
                break
            lead = ""
        if thinking and thinking.text_openers and not (thinking.in_text or reader.position):
            yield from self._takes(thinking.text_openers[0])
            reader.cut()
        self._released.append(reader.cut())
        yield from reader.until((), self._emit_text)

    def _takes(self, literal: str) -> Reading[bool]:
        """Read a literal as the grammar does, to which the same spelled by other tokens is text."""
        reader, start = self._reader, self._reader.position
        if not (yield from reader.take(literal)):
            return False
        places = (literal.find(marker) for marker in self._output.marker_ids)
        if not all(reader.is_token(start + place) for place in places if place >= 0):
            reader.position = start
            return False
        return True

    def _message_start(self, *, may_think: bool) -> Reading[None]:
        reader, thinking, calls = self._reader, self._output.thinking, self._output.calls
        while thinking and may_think and (yield from reader.accept(thinking.opener)):
            yield from self._thought(thinking)
            may_think = bool(thinking.text_closers)
        while calls and self._calls and calls.bare:
            if not (yield from self._calls.block(bare=True, may_be_empty=False)):
                self._released.append(reader.cut())
                break
        if thinking and thinking.text_openers:
            if not (yield from reader.accept(*thinking.text_openers)):
                yield from self._drop_cut_header(thinking)
            reader.cut()

    def _opened_block(self, opener: str) -> Reading[bool]:
        reader, calls = self._reader, self._output.calls
        assert calls
        assert self._calls
        after_opener = reader.position
        if calls.inner_opener and opener.endswith(calls.inner_opener):
            reader.position -= len(calls.inner_opener)
        if (yield from self._calls.block(bare=False, may_be_empty=True)):
            return True
        if reader.text.startswith(opener):
            reader.position = max(reader.position, after_opener)
        self._released.append(reader.cut())
        return False

    def _thought(self, thinking: ThinkingFormat) -> Reading[None]:
        reader, calls = self._reader, self._output.calls
        reader.cut()
        closers = self._after_newlines([thinking.closer], most=1)
        may_call = self._output.calls_in_thinking and not thinking.text_closers
        openers = [calls.opener] if may_call and calls and calls.opener else []
        ends = (*closers, *self._after_newlines(openers, most=2))
        while (yield from reader.until(ends, self._emit_reasoning)) not in ("", *closers):
            if not (yield from self._calls_that_end_the_answer(thinking)):
                self._emit_reasoning(reader.cut())
        reader.cut()
        yield from self._gap(thinking)

    def _calls_that_end_the_answer(self, thinking: ThinkingFormat) -> Reading[bool]:
        """Release calls that stand in a thinking block, if at most its closer follows them.

        Otherwise they were only thought of, and the reader is left where the thought goes on.
        """
        reader, calls, held = self._reader, self._output.calls, list[ToolCall]()
        assert calls
        deltas = CallDeltas(self._id_seed, math.inf, held.append)
        parser = CallParser(calls, self._output.tools, reader, deltas)
        reader.is_tentative, thought_end, are_last = True, reader.position, False
        with suppress(Malformed):
            while (yield from parser.block(bare=False, may_be_empty=False)):
                if thinking.closer in reader.text[thought_end : reader.position]:
                    break
                thought_end = len(reader.text[: reader.position].rstrip())
                if not (yield from reader.accept(calls.opener)):
                    yield from reader.accept(thinking.closer)
                    yield from reader.skip_space()
                    are_last = not ((yield from reader.peek()) or self._is_cut)
                    break
        reader.is_tentative = False
        if are_last:
            self._released += held
        else:
            reader.position = thought_end
        return are_last

    def _gap(self, thinking: ThinkingFormat) -> Reading[None]:
        """Skip the gap, or as many of its newlines as there are."""
        for part in thinking.gap if thinking.gap.isspace() else [thinking.gap]:
            yield from self._reader.take(part)
        self._reader.cut()

    def _drop_cut_header(self, thinking: ThinkingFormat) -> Reading[None]:
        """An answer that ends inside a message's header has no text in that message."""
        reader = self._reader
        yield from reader.peek()
        headers = (thinking.opener, thinking.gap, *thinking.text_openers)
        if reader.ended and any(header.startswith(reader.text) for header in headers):
            reader.position = len(reader.text)

    def _after_newlines(self, markers: Iterable[str], most: int) -> tuple[str, ...]:
        """A template puts newlines before some markers, and they are no part of the text."""
        counts = range(most + 1 if self._output.trims_newlines else 1)
        return tuple("\n" * count + marker for marker in markers for count in counts)

    def _emit_text(self, text: str) -> None:
        self._reader.cut()
        self._released.append(text)

    def _emit_reasoning(self, text: str) -> None:
        self._reader.cut()
        if text := text if self._has_thought else text.lstrip("\n"):
            self._has_thought = True
            self._released.append(Reasoning(text))
