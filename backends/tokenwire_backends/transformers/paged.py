"""The memory of a model whose KV is paged, whether torch runs it or a compiled program does."""

import sys
from dataclasses import replace
from typing import Any, NamedTuple

from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.host_sampling import LogitsModel
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sizing import (
    GpuPolicy,
    Sizes,
    WindowSizes,
    choose_sizes,
    fit_states,
    growing,
)
from tokenwire_backends.transformers.batch import ForwardBatch
from tokenwire_backends.transformers.cache import BLOCK_SIZE, MAX_DRAFT_STATES, Pool, StateTable


class Footprint(NamedTuple):
    """The bytes of a slot's state and of a token's KV, apart from layers with a sliding window."""

    bytes_per_slot: int
    bytes_per_token: int
    sliding: WindowSizes | None = None


class PagedModel(LogitsModel):
    """A model whose KV is in blocks. If it has recurrent layers, each slot holds a state too."""

    block_size, shares_blocks = BLOCK_SIZE, True
    blocks: Pool
    window_blocks: Pool
    states: Pool
    _table: StateTable | None = None
    program: Any = None  # Only a CPU has llvmlite, which its class needs.

    @property
    def max_draft_tokens(self) -> int:
        return sys.maxsize if self.can_truncate else MAX_DRAFT_STATES

    def memory(self) -> Footprint:
        """Return what the pools take, once they are in use."""
        full, windowed = (p.entry_bytes // BLOCK_SIZE for p in (self.blocks, self.window_blocks))
        sliding = WindowSizes(window=self.window_blocks.window, bytes_per_token=windowed)
        return Footprint(self.states.entry_bytes, full, sliding if windowed else None)

    def resize(self, sizes: Sizes) -> None:
        """Take these sizes, and drop all that the cache holds.

        Without `sizes.sliding`, both pools of blocks are as large, and one table serves for both.
        """
        self.sizes, blocks = sizes, -(-sizes.cache_tokens // BLOCK_SIZE)
        if self.can_truncate:
            # The slot is then ignored. Each cached prefix has a block of its own, so with this many
            # slots they never run out.
            self.spare_slots = blocks
        self.blocks.resize(blocks)
        self.window_blocks.resize(-(-(sizes.sliding or sizes).cache_tokens // BLOCK_SIZE))
        self._table = None if self.can_truncate else StateTable(sizes.slots + self.spare_slots)
        self.states.resize(self._table.entries if self._table else 0)
        if self.program:
            self.program.bind(sizes.batch_tokens)

    def begin(self, batch: ForwardBatch) -> None:
        """Check a batch that is about to run, and tell it where its states are."""
        window_blocks = self.window_blocks.size if self.window_blocks.window else None
        batch.check(self.blocks.size, self._table.slots if self._table else None, window_blocks)
        if self._table:
            batch.place_states(map(self._table.advance, batch.segments))

    def keep_hidden(self, rows: Logits) -> Logits:
        """Return the logits in a step's rows of output, each of which ends in a hidden state."""
        width = rows.shape[1] - self.hidden_size
        self.hidden = rows[:, width:]
        return rows[:, :width]

    def copy(self, source: int, target: int, length: int) -> None:
        if self._table:
            self.states.copy(self._table[source], self._table[target])

    def copy_block(self, source: int, target: int, windowed: tuple[int, int] | None = None) -> None:
        self.blocks.copy(source, target)
        self.window_blocks.copy(*windowed or (source, target))

    def truncate(self, slot: int, length: int) -> None:
        if self._table:
            self._table.truncate(slot, length)

    def free(self, slot: int) -> None:
        if self._table:
            self._table.settle(slot)

    def close(self) -> None:
        self.program = None
        for pool in (self.blocks, self.window_blocks, self.states):
            pool.resize(0)


def fit_sizes(
    model: LogitsModel,
    memory: Footprint,
    options: LoadOptions,
    window: int | None,
    free_bytes: int,
    gpu: GpuPolicy | None = None,
    *,
    grows: bool,
) -> Sizes:
    """Fit the states and then the KV cache."""
    (bytes_per_slot, bytes_per_token, sliding), wanted = memory, options
    if not model.can_truncate:
        slots, model.spare_slots = fit_states(options, bytes_per_slot, free_bytes)
        wanted = replace(options, max_concurrent=slots)
        free_bytes -= (slots + model.spare_slots + model.max_draft_tokens) * bytes_per_slot
    sizes = choose_sizes(
        wanted,
        window=window,
        bytes_per_token=bytes_per_token,
        free_bytes=free_bytes,
        gpu=gpu,
        sliding=sliding,
    )
    return growing(sizes, options, free_bytes) if grows else sizes
