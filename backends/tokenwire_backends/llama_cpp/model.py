"""A model on llama.cpp for the batch loop: a slot is a sequence id in one unified KV cache."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenwire_backends.llama_cpp.bindings import MAX_SEQUENCES, Context, Model
from tokenwire_backends.runtime.host_sampling import LogitsModel
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sizing import Sizes

# Each cached prefix takes one of llama.cpp's sequence ids, which are few.
_SPARE_SLOTS = 48
_GGML_F32 = 0
_FLASH_ATTENTION_OFF = 0


class LlamaCppModel(LogitsModel):
    def __init__(
        self,
        model: Model,
        sizes: Sizes,
        threads: int,
        loras: Mapping[str, int],
        overrides: Mapping[str, Any],
    ) -> None:
        self._loras = loras
        self._adapter = ""
        self.sizes = sizes
        self.can_truncate = not model.has_recurrent_state
        # A recurrent model sets a whole state aside for each slot.
        if self.can_truncate:
            self.spare_slots = min(_SPARE_SLOTS, MAX_SEQUENCES - sizes.slots)
        self._sliding_window = model.sliding_window if self.can_truncate else 0
        parameters = {
            "n_ctx": sizes.cache_tokens,
            "n_batch": sizes.batch_tokens,
            "n_seq_max": sizes.slots + self.spare_slots,
            "n_threads": threads,
            "n_threads_batch": threads,
            "kv_unified": True,
            # A cache cut down to a sliding window could not be copied or truncated.
            "swa_full": True,
            "no_perf": True,
        }
        if model.is_float32:
            # Whoever serves float32 wants exact results, and both defaults round to float16.
            parameters |= {"type_k": _GGML_F32, "type_v": _GGML_F32}
            parameters |= {"flash_attn_type": _FLASH_ATTENTION_OFF}
        parameters |= overrides
        self._context = Context(model, **parameters)
        self._thread_counts = (parameters["n_threads"], parameters["n_threads_batch"])
        self.threads = max(self._thread_counts)

    def use_threads(self, most: int) -> None:
        self._context.set_threads(*(min(count, most) for count in self._thread_counts))

    def shortest_prefix(self, slot: int) -> int:
        """Return the shortest prefix that can be copied or kept from a slot.

        Even a full-size cache reuses KV positions that have left their sequence's sliding window.
        """
        oldest = self._context.oldest_position(slot) if self._sliding_window else 0
        return oldest + self._sliding_window if oldest > 0 else 0

    def batch_key(self, adapter: str) -> str:
        return adapter

    def forward(self, segments: Sequence[Segment]) -> Logits:
        if segments[0].adapter != self._adapter:
            self._adapter = segments[0].adapter
            self._context.use_lora(self._loras.get(self._adapter))
        return self._context.process(segments)

    def copy(self, source: int, target: int, length: int) -> None:
        self._context.copy(source, target, length)

    def truncate(self, slot: int, length: int) -> None:
        if not self._context.remove_from(slot, length):
            raise ValueError("a recurrent state cannot be truncated")

    def free(self, slot: int) -> None:
        self._context.remove_from(slot, 0)

    def close(self) -> None:
        self._context.close()
