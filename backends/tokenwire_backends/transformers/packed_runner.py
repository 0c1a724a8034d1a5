"""The runner for attention models: the whole batch in one forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AttentionInterface

from tokenwire_backends.runtime.runner import SPARE_SLOTS, Logits, Segment
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.adapters import Adapters
from tokenwire_backends.transformers.attention import PackedBatch, packed_attention
from tokenwire_backends.transformers.device import fatal_device_errors
from tokenwire_backends.transformers.kv_pool import KvPool

_IMPLEMENTATION = "tokenwire_packed"
AttentionInterface.register(_IMPLEMENTATION, packed_attention)


class PackedRunner:
    """Switches the model to packed attention until it is closed."""

    can_rewind = True
    spare_slots = SPARE_SLOTS

    def __init__(self, model: Any, adapters: Adapters, device: torch.device, sizes: Sizes) -> None:
        self.sizes = sizes
        self._model = model
        self._adapters = adapters
        self._device = device
        self._windows = _attention_windows(model)
        self._pool = KvPool(sizes.cache_tokens)
        self._own_attention = model.config._attn_implementation
        model.set_attn_implementation(_IMPLEMENTATION)

    @property
    def bytes_per_token(self) -> int:
        """Known once a batch has run."""
        return self._pool.bytes_per_token

    def shortest_copy(self, slot: int) -> int:
        return 0

    def batch_key(self, adapter: str) -> str:
        return ""

    @torch.inference_mode()
    def run(self, segments: Sequence[Segment]) -> Logits:
        tokens: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        for segment in segments:
            tokens += segment.token_ids
            positions += range(segment.start, segment.start + len(segment.token_ids))
            rows += range(len(tokens) - segment.logit_rows, len(tokens))
        self._adapters.select(segments)
        with fatal_device_errors():
            output = self._model(
                input_ids=torch.tensor([tokens], device=self._device),
                position_ids=torch.tensor([positions], device=self._device),
                logits_to_keep=torch.tensor(rows, dtype=torch.long, device=self._device),
                use_cache=False,
                packed_batch=PackedBatch(segments, self._pool, self._device),
                packed_windows=self._windows,
            )
            logits: Logits = output.logits[0].float().cpu().numpy()
        return logits

    def copy(self, source: int, target: int, length: int) -> None:
        self._pool.share(source, target, length)

    def trim(self, slot: int, length: int) -> None:
        self._pool.trim(slot, length)

    def free(self, slot: int) -> None:
        self._pool.trim(slot, 0)

    def close(self) -> None:
        self._pool = KvPool(0)
        self._model.set_attn_implementation(self._own_attention)


def _attention_windows(model: Any) -> list[int | None]:
    """Each layer's sliding window; empty if none slides. Raises for what packing would get wrong
    only on a long sequence, where the check at start would not see it."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    if not model.is_backend_compatible() or getattr(model, "_is_stateful", False):
        raise NotImplementedError("its attention cannot be replaced")
    if set(kinds or ()) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError("it has layers other than full or sliding attention")
    if getattr(config, "attention_chunk_size", None):
        raise NotImplementedError("it has chunked attention")
    if not (window := getattr(config, "sliding_window", None)):
        return []
    kinds = kinds or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]
