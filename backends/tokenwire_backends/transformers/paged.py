"""The memory of a model whose KV is paged, whether torch runs it or a compiled program does."""

from dataclasses import replace
from typing import Any

from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.host_sampling import LogitsModel
from tokenwire_backends.runtime.sizing import GpuPolicy, Sizes, choose_sizes, fit_states, growing
from tokenwire_backends.transformers.batch import ForwardBatch
from tokenwire_backends.transformers.cache import BLOCK_SIZE, Pool


class PagedModel(LogitsModel):
    """A model whose KV is in blocks. If it has recurrent layers, each slot holds a state too."""

    block_size, shares_blocks = BLOCK_SIZE, True
    blocks: Pool
    states: Pool
    program: Any = None  # Only a CPU has llvmlite, which its class needs.

    def memory(self) -> tuple[int, int]:
        """Return the bytes of a slot's state and of a token's KV, once the pools are in use."""
        return self.states.entry_bytes, self.blocks.entry_bytes // BLOCK_SIZE

    def resize(self, sizes: Sizes) -> None:
        """Take these sizes, and drop all that the cache holds."""
        self.sizes, blocks = sizes, -(-sizes.cache_tokens // BLOCK_SIZE)
        if self.can_truncate:
            # The slot is then ignored. Each cached prefix has a block of its own, so with this many
            # slots they never run out.
            self.spare_slots = blocks
        self.blocks.resize(blocks)
        self.states.resize(sizes.slots + self.spare_slots)
        if self.program:
            self.program.bind(sizes.batch_tokens)

    def check(self, batch: ForwardBatch) -> None:
        batch.check(self.blocks.size, None if self.can_truncate else self.states.size)

    def copy(self, source: int, target: int, length: int) -> None:
        self.states.copy(source, target)

    def copy_block(self, source: int, target: int) -> None:
        self.blocks.copy(source, target)

    def truncate(self, slot: int, length: int) -> None:
        if not self.can_truncate:
            raise ValueError("a recurrent state cannot be truncated")

    def close(self) -> None:
        self.program = None
        self.blocks.resize(0)
        self.states.resize(0)


def fit_sizes(
    model: LogitsModel,
    memory: tuple[int, int],
    options: LoadOptions,
    window: int | None,
    free_bytes: int,
    gpu: GpuPolicy | None = None,
    *,
    grows: bool,
) -> Sizes:
    """Fit the states and then the KV cache. `memory` is the bytes of a slot and of a token."""
    (bytes_per_slot, bytes_per_token), wanted = memory, options
    if not model.can_truncate:
        slots, model.spare_slots = fit_states(options, bytes_per_slot, free_bytes)
        wanted = replace(options, max_concurrent=slots)
        free_bytes -= (slots + model.spare_slots) * bytes_per_slot
    room = {"bytes_per_token": bytes_per_token, "free_bytes": free_bytes}
    sizes = choose_sizes(wanted, window=window, **room, gpu=gpu)
    return growing(sizes, options, free_bytes) if grows else sizes
