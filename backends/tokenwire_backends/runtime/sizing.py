"""Choose a context length and a KV cache that fit in memory."""

import sys
from dataclasses import dataclass, replace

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
# A conversation needs only a few checkpoints, so more than these would seldom be read.
_MAX_SPARE_SLOTS = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuPolicy:
    """How an engine uses a GPU that has memory of its own."""

    most_slots: int  # Beyond these, a larger batch is no faster on this engine.
    memory_share: float = 0.8  # The KV cache takes this share of the free memory.
    batch_tokens: int = 2048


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

    def __str__(self) -> str:
        mebibytes = self.cache_tokens * self.bytes_per_token / 2**20
        tokens = f"up to {self.cache_tokens}" if self.assured_tokens else self.cache_tokens
        return (
            f"context {self.context_length} tokens, {self.slots} slots sharing a KV cache of "
            f"{tokens} tokens ({mebibytes:.0f} MiB), {self.batch_tokens} tokens a step"
        )


def default_context(window: int | None) -> int:
    return min(window or _DEFAULT_CONTEXT_LIMIT, _DEFAULT_CONTEXT_LIMIT)


def choose_sizes(
    options: LoadOptions,
    *,
    window: int | None,
    bytes_per_token: int,
    free_bytes: int,
    gpu: GpuPolicy | None,
) -> Sizes:
    """Honour the sizes that the operator gave and fit the others to `free_bytes`.

    `window` is the length that the model was trained for, or `None` if it has no limit.
    """
    share = gpu.memory_share if gpu else CPU_MEMORY_SHARE
    affordable = int(free_bytes * share) // max(bytes_per_token, 1)
    sizes = sizes_within(options, window, affordable, attends=bool(bytes_per_token), gpu=gpu)
    if (needed := sizes.cache_tokens * bytes_per_token) > free_bytes:
        raise LoadError(
            f"a KV cache of {sizes.cache_tokens} tokens needs {needed >> 20} MiB, but "
            f"{free_bytes >> 20} MiB is free; lower --context-length or --cache-tokens"
        )
    return replace(sizes, bytes_per_token=bytes_per_token)


def fit_states(options: LoadOptions, bytes_per_slot: int, free_bytes: int) -> tuple[int, int]:
    """Return how many recurrent states running sequences get, and how many checkpoints do."""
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
    if options.cache_tokens or not sizes.bytes_per_token:
        return sizes
    contexts = max(sizes.slots, 0 if options.no_prefix_cache else _MIN_CACHED_CONTEXTS)
    tokens = min(sizes.context_length * contexts, affordable_tokens(sizes, free_bytes), max_tokens)
    if tokens <= sizes.cache_tokens:
        return sizes
    return replace(sizes, cache_tokens=tokens, assured_tokens=sizes.cache_tokens)


def affordable_tokens(sizes: Sizes, free_bytes: int) -> int:
    """Return how large a growing cache may be. `free_bytes` includes what it already holds.

    Each cache leaves at least as much free as it takes, so any number of servers that share a
    machine stop growing before it is full.
    """
    # The kernel counts mapped weights as free, but each step would have to read them again.
    room = free_bytes - host.mapped_file_bytes()
    return min(int(room * CPU_MEMORY_SHARE), room - _MIN_FREE_BYTES) // sizes.bytes_per_token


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
