"""One step's tokens as a packed row, with all that an operator needs to know of their sequences."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.transformers.cache import BLOCK_SIZE
from tokenwire_backends.transformers.vision.features import Features

if TYPE_CHECKING:  # A compiled program runs without it.
    import torch


class Lora(NamedTuple):
    """What all LoRAs add to one layer. Adapter `n` has the rows from `starts[n]` to the next."""

    down: torch.Tensor  # This is [rank, in].
    up: torch.Tensor  # This is [rank, out].
    starts: list[int]


class Adapters(NamedTuple):
    loras: Mapping[str, int]  # Each LoRA has a number.
    layers: Mapping[str, Lora]
    soft_prompts: Mapping[str, torch.Tensor]

    @property
    def soft_tokens(self) -> dict[str, int]:
        return {
            name: len(self.soft_prompts.get(name, ()))
            for name in {**self.loras, **self.soft_prompts}
        }


NO_ADAPTERS = Adapters({}, {}, {})


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    first_row: int
    tokens: int
    position: int  # This many of the sequence's tokens come before them.
    table: int  # The sequence's block table starts at this index of `block_tables`.
    slot: int

    @property
    def blocks(self) -> int:
        """Return how many blocks the sequence has up to the span's end."""
        return -(-(self.position + self.tokens) // BLOCK_SIZE)


class _Given(NamedTuple):
    """The part of an image or of a soft prompt that is in a batch."""

    first_row: int
    first_token: int
    tokens: int
    position: int  # An image's own positions count from this one.
    features: Features


class ForwardBatch:
    def __init__(self, segments: Sequence[Segment], adapters: Adapters = NO_ADAPTERS) -> None:
        self.segments, self._adapters = segments, adapters
        tokens: list[int] = []
        positions: list[int] = []
        self.columns = {"input_ids": tokens, "position_ids": positions}  # The model takes these.
        self.wanted: list[int] = []  # These rows need their logits.
        self.sequences: list[Span] = []
        self.block_tables = array("i")  # The tables are laid end to end.
        self.lora_rows: defaultdict[int, list[int]] = defaultdict(list)
        self._given: list[_Given] = []
        for segment in segments:
            row, count, start = len(tokens), len(segment.token_ids), segment.start
            span = Span(row, count, start, len(self.block_tables), segment.slot)
            self.sequences.append(span)
            self.block_tables.extend(segment.block_table[: span.blocks])
            tokens += segment.token_ids
            self.wanted += range(len(tokens) - segment.logit_rows, len(tokens))
            for run, image, position in segment.runs():
                first = run.start - image.tokens.start if image else 0
                if image:
                    self._given.append(
                        _Given(len(positions), first, len(run), position, image.encoded.features)
                    )
                positions += range(position + first, position + first + len(run))
            if segment.adapter in adapters.loras:
                self.lora_rows[adapters.loras[segment.adapter]] += range(row, row + count)
            elif len(adapters.soft_prompts.get(segment.adapter, ())) > start:
                prompt = adapters.soft_prompts[segment.adapter]
                self._given.append(
                    _Given(row, start, min(count, len(prompt) - start), 0, Features(prompt))
                )
        self.rows = len(tokens)
        self.window_tables = self.block_tables  # Layers with a window read these.
        if any(segment.window_table for segment in segments):
            self.window_tables = array("i")
            for segment, span in zip(segments, self.sequences, strict=True):
                table = segment.window_table or segment.block_table
                self.window_tables.extend(table[: span.blocks])
        # The state after a draft token goes to this slot. Any other row has -1.
        self.draft_slots = array("i", [-1]) * self.rows
        self.longest = max(span.position + span.tokens for span in self.sequences)

    @property
    def hidden(self) -> Logits | None:
        """Return the hidden state that goes in with each token, if any does."""
        rows = [segment.hidden for segment in self.segments if segment.hidden is not None]
        return np.concatenate(rows) if rows else None

    @property
    def is_plain(self) -> bool:
        """Tell whether no token has a LoRA or an embedding of its own."""
        return not (self.lora_rows or self._given)

    def check(self, blocks: int, slots: int | None, window_blocks: int | None = None) -> None:
        """Raise if the batch reaches outside the pools, since the kernels check no address."""
        needed = sum(span.blocks for span in self.sequences)
        for tables, size in ((self.block_tables, blocks), (self.window_tables, window_blocks)):
            if size is not None:
                table = np.asarray(tables)
                if len(table) < needed or not 0 <= table.min() <= table.max() < size:
                    raise ValueError("a block table does not cover its sequence within the pool")
        if slots is not None and not all(0 <= span.slot < slots for span in self.sequences):
            raise ValueError("a slot lies outside the pool of states")

    def place_states(self, slots: Iterable[list[int]]) -> None:
        """Give each sequence the slot that it starts from, and one for each of its draft tokens."""
        for index, (first, *drafts) in enumerate(slots):
            span = self.sequences[index] = self.sequences[index]._replace(slot=first)
            end = span.first_row + span.tokens
            self.draft_slots[end - len(drafts) : end] = array("i", drafts)

    def state_steps(self) -> Iterator[tuple[list[Span], list[int]]]:
        """Yield, in order, spans of equal length and the slots that take the states after them."""
        settled, drafts = [], []
        for span in self.sequences:
            rows = range(span.first_row, span.first_row + span.tokens)
            slots = [slot for slot in self.draft_slots[rows.start : rows.stop] if slot >= 0]
            if count := span.tokens - len(slots):
                settled.append(span._replace(tokens=count))
            for index, (before, after) in enumerate(pairwise([span.slot, *slots]), count):
                drafts.append(([Span(rows[index], 1, span.position + index, 0, before)], [after]))
        for group in groups(settled):
            yield group, [span.slot for span in group]
        yield from drafts

    def spans(self, max_tokens: int) -> list[Span]:
        """Cut the sequences into spans of at most `max_tokens`."""
        return [
            Span(row + done, min(max_tokens, count - done), position + done, table, slot)
            for row, count, position, table, slot in self.sequences
            for done in range(0, count, max_tokens)
        ]

    def narrowed(self) -> ForwardBatch:
        """Return the batch of only the wanted rows."""
        narrowed = []
        for each in filter(lambda segment: segment.logit_rows, self.segments):
            ids = each.token_ids[-each.logit_rows :]
            start = each.start + len(each.token_ids) - len(ids)
            narrowed.append(replace(each, start=start, token_ids=ids, images=()))
        return ForwardBatch(narrowed, self._adapters)

    @cached_property
    def visible_ends(self) -> array[int] | None:
        """Return the position before which each row's attention ends, unless all are causal."""
        if not any(segment.bidirectional for segment in self.segments):
            return None
        ends = array("i")
        for segment, (row, count, start, *_) in zip(self.segments, self.sequences, strict=True):
            ends.extend(range(start + 1, start + count + 1))
            for block in segment.bidirectional:
                if own := range(max(block.start, start), min(block.stop, start + count)):
                    first = row + own.start - start
                    ends[first : first + len(own)] = array("i", [own.stop]) * len(own)
        return ends

    def overrides(self, image: Features | None) -> dict[str, torch.Tensor]:
        """Return what images and soft prompts give the decoder, with a row for each token.

        `image` is any that the model has encoded. Only the rows that are `given` count.
        """
        if not self._given:
            return {}
        like = image or self._given[0].features
        blank = like.embeddings.new_zeros
        tensors = {"given": blank(self.rows, 1).bool()}
        tensors["embeddings"] = blank(self.rows, like.embeddings.shape[1])
        if like.positions is not None:
            positions = like.positions.new_tensor(self.columns["position_ids"])
            tensors["axes"] = positions[:, None].repeat(1, like.positions.shape[1])
        if like.deepstack is not None:
            tensors["deepstack"] = blank(self.rows, *like.deepstack.shape[1:])
        for row, token, count, position, features in self._given:
            rows, own = slice(row, row + count), slice(token, token + count)
            tensors["given"][rows], tensors["embeddings"][rows] = True, features.embeddings[own]
            if features.positions is not None:
                tensors["axes"][rows] = features.positions[own] + position
            if features.deepstack is not None:
                tensors["deepstack"][rows] = features.deepstack[own]
        return tensors

    def inputs(self, device: torch.device, image: Features | None) -> dict[str, torch.Tensor]:
        """Return the columns as the model takes them, and the overrides."""
        import torch

        columns = {name: torch.tensor([ids], device=device) for name, ids in self.columns.items()}
        if (hidden := self.hidden) is not None:
            columns["hidden"] = torch.tensor(hidden[None], device=device)
        return columns | self.overrides(image)


def groups(spans: Iterable[Span], by_length: bool = False) -> Iterator[list[Span]]:
    """Yield the spans that add equally many tokens, and so fit in one tensor."""
    grouped: defaultdict[Any, list[Span]] = defaultdict(list)
    for span in spans:
        # Short histories all go together, since padding them costs less than another call.
        length = max(span.position + span.tokens, 255).bit_length() if by_length else 0
        grouped[span.tokens, length].append(span)
    yield from grouped.values()
