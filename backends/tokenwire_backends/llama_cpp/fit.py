"""Fit the KV cache and the slots to memory, by what llama.cpp says that each choice would take.

Its need is not a number of bytes for each token. A recurrent state or a sliding window takes room
for each slot, and the layers may lie on several devices.
"""

import logging
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from tokenwire_backends.llama_cpp.devices import Gpu, MemoryUse
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.sizing import (
    CPU_MEMORY_SHARE,
    GpuPolicy,
    Sizes,
    growing,
    sizes_within,
)

log = logging.getLogger(__name__)

# All logits are copied to the host, which samples one row at a time.
_GPU = GpuPolicy(most_slots=64)
_CACHE_PADDING = 256  # llama.cpp rounds its cache up to a multiple of this.
# What the default slots, and then the spare ones, take for themselves is held to these shares of
# the budget.
_SLOTS_SHARE, _SPARE_SHARE = 0.5, 0.25
# Even a slot with no state of its own takes a row of logits.
_NEGLIGIBLE_SHARE = 0.02
# Flash attention reads only a sequence's own KV. Without it, each step reads every cached prefix.
_MAX_UNFUSED_TOKENS = 16_384


class Fit:
    """The memory that a model may take, and what it would take at each size.

    `measure(cache_tokens, sequences, batch_tokens)` asks llama.cpp, and allocates nothing.
    """

    def __init__(self, measure: Callable[[int, int, int], MemoryUse], free_host_bytes: int) -> None:
        self._measure = cache(measure)
        smallest = self._measure(_CACHE_PADDING, 1, _CACHE_PADDING)
        self.gpus = sorted(filter(None, +smallest.weights), key=lambda gpu: gpu.name)
        self._policy = _GPU if any(not gpu.unified for gpu in self.gpus) else None
        unified = (gpu.free_bytes for gpu in self.gpus if gpu.unified)
        self._free_host_bytes = min([free_host_bytes, *unified])

    def choose(
        self, options: LoadOptions, *, window: int, attends: bool, most_spare: Callable[[int], int]
    ) -> tuple[Sizes, int]:
        """Return the sizes and the number of spare slots. What the operator gave is never cut."""

        def within(slots: int | None, affordable: int) -> Sizes:
            given = replace(options, max_concurrent=slots)
            return sizes_within(given, window, affordable, attends=attends, gpu=self._policy)

        wanted = within(options.max_concurrent, 2**30)

        def fitted(slots: int | None, sequences: int) -> Sizes:
            def fits(units: int) -> bool:
                sizes = replace(wanted, cache_tokens=units * _CACHE_PADDING)
                return self._share(sizes, sequences) <= 1

            units = _most(-(-wanted.cache_tokens // _CACHE_PADDING), fits)
            return within(slots, units * _CACHE_PADDING)

        slots = options.max_concurrent
        if not slots:
            alone = fitted(None, 1)
            slots = 1 + self._more_slots(alone, 1, alone.slots - 1, _SLOTS_SHARE, options)
        sizes = fitted(slots, slots)
        spare = self._more_slots(sizes, slots, most_spare(slots), _SPARE_SHARE, options)
        sizes = fitted(slots, slots + spare)
        use = self._use(sizes, slots + spare)
        for gpu, size in self._needs(use).items():
            if size > self._free_bytes(gpu):
                text = "these sizes need %d MiB on %s, but %d MiB is free; trying them all the same"
                log.warning(
                    text, size >> 20, gpu.name if gpu else "cpu", self._free_bytes(gpu) >> 20
                )
        return self._priced(sizes, slots + spare), spare

    def grow(self, sizes: Sizes, spare: int, options: LoadOptions, *, flash: bool) -> Sizes:
        """Let a default cache on a CPU follow free memory.

        A token's price at `sizes` includes the states and windows, so no further token costs more.
        """
        most = sys.maxsize if flash else _MAX_UNFUSED_TOKENS
        grown = growing(sizes, options, self._free_host_bytes, max_tokens=most)
        return self._priced(grown, sizes.slots + spare)

    def _priced(self, sizes: Sizes, sequences: int) -> Sizes:
        total = self._use(sizes, sequences).cache.total()
        return replace(sizes, bytes_per_token=total // sizes.cache_tokens)

    def _more_slots(
        self, sizes: Sizes, slots: int, most: int, share: float, options: LoadOptions
    ) -> int:
        """Return how many slots can be added for `share` of the budget, up to `most`."""
        if given := options.cache_tokens or options.context_length:
            # The cache cannot shrink below this to make room for them.
            least = replace(sizes, cache_tokens=given)
            share = min(share, max(1 - self._share(least, slots), _NEGLIGIBLE_SHARE))
        limit = self._share(sizes, slots) + share
        return _most(most, lambda more: self._share(sizes, slots + more) <= limit)

    def _share(self, sizes: Sizes, sequences: int) -> float:
        """Return the share of its budget that the fullest device would give."""
        return max(
            size / max(self._free_bytes(gpu) * (_GPU.memory_share if gpu else CPU_MEMORY_SHARE), 1)
            for gpu, size in self._needs(self._use(sizes, sequences)).items()
        )

    def _use(self, sizes: Sizes, sequences: int) -> MemoryUse:
        padded = -(-sizes.cache_tokens // _CACHE_PADDING) * _CACHE_PADDING
        return self._measure(padded, sequences, sizes.batch_tokens)

    def _needs(self, use: MemoryUse) -> Counter[Gpu | None]:
        needs: Counter[Gpu | None] = Counter({None: 0})
        for gpu, size in (use.cache + use.compute).items():
            needs[None if gpu and gpu.unified else gpu] += size
        return needs

    def _free_bytes(self, gpu: Gpu | None) -> int:
        return gpu.free_bytes if gpu else self._free_host_bytes


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """Return the largest number up to `limit` that fits, or 0. Most often `limit` itself does."""
    if not limit or fits(limit):
        return limit
    return bisect_left(range(1, limit), True, key=lambda number: not fits(number))
