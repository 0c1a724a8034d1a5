"""Choose how many recurrent states fit in memory, before the KV cache takes its share."""

from tokenwire_backends.errors import LoadError
from tokenwire_backends.options import LoadOptions

_MEMORY_SHARE = 0.25
# A conversation needs only a few checkpoints, so more than these would seldom be read.
_MOST_SPARE_SLOTS = 64


def fit_states(options: LoadOptions, bytes_per_slot: int, free_bytes: int) -> tuple[int, int]:
    """Return the slots for running sequences, and the spare ones for checkpoints."""
    affordable = int(free_bytes * _MEMORY_SHARE) // max(bytes_per_slot, 1)
    slots = options.max_concurrent or min(options.slots, max(affordable // 2, 1))
    if slots * bytes_per_slot > free_bytes:
        raise LoadError(
            f"the recurrent states of {slots} requests need {slots * bytes_per_slot >> 20} MiB, "
            f"but {free_bytes >> 20} MiB is free; lower --max-concurrent"
        )
    return slots, min(max(affordable - slots, 0), _MOST_SPARE_SLOTS)
