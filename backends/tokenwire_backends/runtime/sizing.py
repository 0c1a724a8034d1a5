"""Choose a context length and a KV cache that fit in memory."""

import sys
from dataclasses import dataclass, replace
from typing import TypeVar

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading import host
from tokenwire_backends.options import LoadOptions

# A step has at most this many rows of logits beyond one for each sequence. A row is as long as the
# vocabulary.
MOST_EXTRA_LOGIT_ROWS = 63

_DEFAULT_CONTEXT_LIMIT = 32_768
_MIN_DEFAULT_CONTEXT = 256
# A cache in the host's memory starts with this much, and `growing` lets it have more.
_CPU_CACHE_TOKENS = 8192
# Callers take turns, so even with fewer slots a growing cache may hold this many whole contexts.
_MIN_CACHED_CONTEXTS = 16
# A growing cache leaves this much free for what requests take outside it.
_MIN_FREE_BYTES = 3 * 2**29
# A step cannot be interrupted, so its size bounds how long a cancellation or a neighbour waits.
_CPU_BATCH_TOKENS = 512
# The rest of free memory is for activations, and for the rest of the machine.
CPU_MEMORY_SHARE = 0.5
# A GPU gets a slot for this much of its cache, or for each whole context if that is shorter.
_TOKENS_PER_SLOT = 512
# Recurrent states take this share of free memory, before the KV cache takes its own.
_STATES_SHARE = 0.25
# A conversation needs only a few saved states, so more than these would seldom be read.
_MAX_SPARE_SLOTS = 64
# A prompt that leaves a cached one this near its end can still start from its sliding window.
_MAX_WINDOW_MARGIN = 256
# Each slot would like a window for its sequence, for that one's saved state, and for its answer.
_WINDOWS_PER_SLOT = 3
# Where memory is short, layers with a window keep at most this share of the tokens that all layers
# could keep alike. Short sequences lose the rest, and long ones gain a multiple of it.
_MAX_WINDOW_SHARE = 0.75
_PARTIAL_BLOCKS_TOKENS = 32  # A window may start inside one block and end inside another.


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuPolicy:
    """How an engine uses a GPU that has memory of its own."""

    most_slots: int  # Beyond these, a larger batch is no faster on this engine.
    memory_share: float = 0.8  # The KV cache takes this share of the free memory.
    batch_tokens: int = 2048


@dataclass(frozen=True, slots=True, kw_only=True)
class WindowSizes:
    """The pool of the layers that have a sliding window. Its fields are named as in `Sizes`."""

    window: int
    bytes_per_token: int
    cache_tokens: int = 0
    assured_tokens: int | None = None

    @property
    def margin(self) -> int:
        """Return how many tokens these layers keep after they have left the window."""
        return min(self.window, _MAX_WINDOW_MARGIN)

    def tokens_for(self, windows: int, batch_tokens: int) -> int:
        return windows * (self.window + self.margin + _PARTIAL_BLOCKS_TOKENS) + batch_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    """An engine's limits. All slots share `cache_tokens`, and none reserves a whole context."""

    context_length: int
    slots: int
    cache_tokens: int
    batch_tokens: int  # One step holds at most this many tokens.
    bytes_per_token: int = 0
    # If this is set, the cache grows beyond it only while the host has memory to spare.
    assured_tokens: int | None = None
    # If this is set, `bytes_per_token` counts only the layers without a sliding window.
    sliding: WindowSizes | None = None

    @property
    def cache_bytes(self) -> int:
        pools = (self, self.sliding) if self.sliding else (self,)
        return sum(pool.cache_tokens * pool.bytes_per_token for pool in pools)

    def __str__(self) -> str:
        windows = f" and {_describe(self.sliding)} in sliding windows" if self.sliding else ""
        return (
            f"context {self.context_length} tokens, {self.slots} slots sharing a KV cache of "
            f"{_describe(self)}{windows}, {self.batch_tokens} tokens a step"
        )


_Pool = TypeVar("_Pool", Sizes, WindowSizes)


def _describe(pool: Sizes | WindowSizes) -> str:
    mebibytes = pool.cache_tokens * pool.bytes_per_token / 2**20
    return f"{'up to ' * bool(pool.assured_tokens)}{pool.cache_tokens} tokens ({mebibytes:.0f} MiB)"


def default_context(window: int | None) -> int:
    return min(window or _DEFAULT_CONTEXT_LIMIT, _DEFAULT_CONTEXT_LIMIT)


def choose_sizes(
    options: LoadOptions,
    *,
    window: int | None,
    bytes_per_token: int,
    free_bytes: int,
    gpu: GpuPolicy | None,
    sliding: WindowSizes | None = None,
) -> Sizes:
    """Honour the sizes that the operator gave and fit the others to `free_bytes`.

    `window` is the length that the model was trained for, or `None` if it has no limit.
    """
    budget = int(free_bytes * (gpu.memory_share if gpu else CPU_MEMORY_SHARE))
    all_layers = bytes_per_token + (sliding.bytes_per_token if sliding else 0)
    if sliding and sliding.window >= (options.context_length or default_context(window)):
        bytes_per_token, sliding = all_layers, None  # No token ever leaves such a window.
    affordable = budget // max(all_layers, 1)
    sizes = sizes_within(options, window, affordable, attends=bool(all_layers), gpu=gpu)
    if sliding and options.cache_tokens and options.cache_tokens * all_layers <= free_bytes:
        sliding = replace(sliding, cache_tokens=options.cache_tokens)
    elif sliding:
        # What the layers with a window can do without goes to the others.
        wanted = sliding.tokens_for(_WINDOWS_PER_SLOT * sizes.slots, sizes.batch_tokens)
        needed = sliding.tokens_for(1, sizes.batch_tokens)
        kept = max(min(wanted, int(affordable * _MAX_WINDOW_SHARE)), needed)
        longer = (budget - kept * sliding.bytes_per_token) // max(bytes_per_token, 1)
        options = replace(options, max_concurrent=sizes.slots)
        sizes = sizes_within(options, window, max(affordable, longer), attends=True, gpu=gpu)
        left = (budget - sizes.cache_tokens * bytes_per_token) // sliding.bytes_per_token
        sliding = replace(sliding, cache_tokens=min(max(kept, left), sizes.cache_tokens))
    sizes = replace(sizes, bytes_per_token=bytes_per_token, sliding=sliding)
    if sizes.cache_bytes > free_bytes:
        raise LoadError(
            f"a KV cache of {sizes.cache_tokens} tokens needs {sizes.cache_bytes >> 20} MiB, but "
            f"{free_bytes >> 20} MiB is free; lower --context-length or --cache-tokens"
        )
    return sizes


def fit_states(options: LoadOptions, bytes_per_slot: int, free_bytes: int) -> tuple[int, int]:
    """Return how many recurrent states running sequences get, and how many may be saved."""
    affordable = int(free_bytes * _STATES_SHARE) // max(bytes_per_slot, 1)
    slots = options.max_concurrent or min(options.slots, max(affordable // 2, 1))
    if slots * bytes_per_slot > free_bytes:
        raise LoadError(
            f"the recurrent states of {slots} requests need {slots * bytes_per_slot >> 20} MiB, "
            f"but {free_bytes >> 20} MiB is free; lower --max-concurrent"
        )
    return slots, min(max(affordable - slots, 0), _MAX_SPARE_SLOTS)


def growing(
    sizes: Sizes, options: LoadOptions, free_bytes: int, *, max_tokens: int = sys.maxsize
) -> Sizes:
    """Let a default cache follow free memory. Its pages must become resident only as it fills."""
    if options.cache_tokens or not sizes.cache_bytes:
        return sizes
    contexts = max(sizes.slots, 0 if options.no_prefix_cache else _MIN_CACHED_CONTEXTS)
    room = affordable_bytes(free_bytes)
    sizes = _grown(sizes, min(sizes.context_length * contexts, max_tokens), room)
    if sizes.sliding and sizes.assured_tokens:
        # Only use shows which pool needs the memory, so either may take it.
        return replace(sizes, sliding=_grown(sizes.sliding, sizes.cache_tokens, room))
    return sizes


def _grown(pool: _Pool, max_tokens: int, max_bytes: int) -> _Pool:
    tokens = min(max_tokens, max_bytes // max(pool.bytes_per_token, 1))
    if tokens <= pool.cache_tokens:
        return pool
    return replace(pool, cache_tokens=tokens, assured_tokens=pool.cache_tokens)


def affordable_bytes(free_bytes: int) -> int:
    """Return how large a growing cache may be. `free_bytes` includes what it already holds.

    Each cache leaves at least as much free as it takes, so any number of servers that share a
    machine stop growing before it is full.
    """
    # The kernel counts mapped weights as free, but each step would have to read them again.
    room = free_bytes - host.mapped_file_bytes()
    return min(int(room * CPU_MEMORY_SHARE), room - _MIN_FREE_BYTES)


def sizes_within(
    options: LoadOptions,
    window: int | None,
    affordable: int,
    *,
    attends: bool,
    gpu: GpuPolicy | None,
) -> Sizes:
    """Fit the sizes that the operator left open to a KV cache of `affordable` tokens."""
    context, cache = options.context_length, options.cache_tokens
    # With no KV cache there are no positions to run out of.
    if attends and context and window and context > window:
        raise LoadError(f"--context-length {context} is above the model's window; use {window}")
    if context and cache and cache < context:
        raise LoadError(f"--cache-tokens {cache} cannot hold one request; use {context} or more")

    if not context:
        room = cache or max(affordable, _MIN_DEFAULT_CONTEXT)
        context = min(default_context(window), room)
    slots = options.slots
    if gpu and attends and not options.max_concurrent:
        fitting = (cache or affordable) // min(context, _TOKENS_PER_SLOT)
        slots = min(max(fitting, slots), gpu.most_slots)
    if not cache:
        wanted = context * slots
        if attends:
            wanted = min(wanted, affordable) if gpu else min(wanted, affordable, _CPU_CACHE_TOKENS)
        cache = max(context, wanted)
    return Sizes(
        context_length=context,
        slots=slots,
        cache_tokens=cache,
        batch_tokens=max(gpu.batch_tokens if gpu else _CPU_BATCH_TOKENS, slots),
    )
