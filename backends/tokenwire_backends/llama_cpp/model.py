"""A model on llama.cpp for the batch loop: a slot is a sequence id in one unified KV cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokenwire_backends.llama_cpp.bindings import Context, Model
from tokenwire_backends.runtime.host_sampling import LogitsModel
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sizing import Sizes

# These keep a cache for each sequence. llama.cpp puts off a copy between two of them until the next
# forward pass, by when the source may have been cleared.
_SEPARATE_CACHES = ("deepseek4", "deepseek41")
# llama.cpp writes this one's recurrent state to the wrong place if a pass holds several sequences.
_UNBATCHED = ("plamo2",)


class LlamaCppModel(LogitsModel):
    shares_blocks = True

    def __init__(
        self, model: Model, sizes: Sizes, loras: Mapping[str, int], parameters: Mapping[str, Any]
    ) -> None:
        self._loras = loras
        self._adapter = ""
        self._context = Context(model, **parameters)
        self.sizes = sizes
        self.spare_slots = parameters["n_seq_max"] - sizes.slots
        self.can_truncate = not model.has_recurrent_state
        self._window = model.sliding_window
        self.drops_old_kv = bool(self._window)
        self._separate_caches = model.architecture in _SEPARATE_CACHES
        self._batches = model.architecture not in _UNBATCHED
        # Where it saves memory, llama.cpp gives the sliding-window layers only one window for each
        # slot. It reuses a position there only if one sequence holds it, so none may be shared.
        windows = self._window * parameters["n_seq_max"] + self._context.ubatch_tokens
        self._own_windows = (
            self.drops_old_kv
            and not parameters["swa_full"]
            and windows < self._context.cache_tokens
        )
        self._thread_counts = (parameters["n_threads"], parameters["n_threads_batch"])
        self.threads = max(self._thread_counts)

    def use_threads(self, most: int) -> None:
        self._context.set_threads(*(min(count, most) for count in self._thread_counts))

    def shortest_prefix(self, slot: int) -> int:
        """Return the shortest prefix that can be copied or kept from a slot.

        Even a full-size cache reuses KV positions that have left their sequence's sliding window.
        """
        oldest = self._context.oldest_position(slot) if self._window else 0
        return oldest + self._window if oldest > 0 else 0

    def batch_key(self, adapter: str) -> str:
        return adapter

    def forward(self, segments: Sequence[Segment]) -> Logits:
        if segments[0].adapter != self._adapter:
            self._adapter = segments[0].adapter
            self._context.use_lora(self._loras.get(self._adapter))
        if self._batches:
            return self._context.process(segments)
        return np.concatenate([self._context.process([segment]).copy() for segment in segments])

    def copy(self, source: int, target: int, length: int) -> None:
        if self._separate_caches:
            self._context.duplicate(source, target, windows_only=False)
            return
        self._context.share(source, target, length if self.can_truncate else None)
        if self._own_windows:
            self._context.duplicate(target, target, windows_only=True)

    def truncate(self, slot: int, length: int) -> None:
        if not self._context.remove_from(slot, length):
            raise ValueError("a recurrent state cannot be truncated")

    def free(self, slot: int) -> None:
        self._context.remove_from(slot, 0)

    def close(self) -> None:
        self._context.close()
