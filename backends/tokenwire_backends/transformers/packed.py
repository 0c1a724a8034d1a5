"""Run the tokens of many sequences as one packed row, with no padding.

Every layer but attention works token by token, so the model's own code runs on the packed row. Only
attention needs to know where one sequence ends and the next begins, and only it is replaced.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AttentionInterface

from tokenwire_backends.runtime.host_sampling import LogitsModel
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.adapters import Adapters
from tokenwire_backends.transformers.device import fatal_device_errors
from tokenwire_backends.transformers.kv_pool import BLOCK_SIZE, AttentionInputs, KvPool

_IMPLEMENTATION = "tokenwire_packed"


class PackedModel(LogitsModel):
    block_size = BLOCK_SIZE

    def __init__(self, model: Any, adapters: Adapters, device: torch.device, pool: KvPool) -> None:
        self._model = model
        self._adapters = adapters
        self._device = device
        self._pool = pool
        self._windows = _attention_windows(model)
        model.set_attn_implementation(_IMPLEMENTATION)

    @property
    def bytes_per_token(self) -> int:
        return self._pool.bytes_per_token

    def resize(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._pool.resize(sizes.cache_tokens)
        # A slot is only a name here. Each cached prefix has a block of its own, so none runs out.
        self.spare_slots = self._pool.blocks

    @torch.inference_mode()
    def forward(self, segments: Sequence[Segment]) -> Logits:
        tokens, positions, wanted = pack(segments)
        self._adapters.select(segments)
        with fatal_device_errors():
            self._pool.begin(segments)
            output = self._call_model(
                self._pool.attend,
                input_ids=torch.tensor([tokens], device=self._device),
                position_ids=torch.tensor([positions], device=self._device),
                logits_to_keep=torch.tensor(wanted, dtype=torch.long, device=self._device),
            )
            logits: Logits = output[0].float().cpu().numpy()
        return logits

    def copy_block(self, source: int, target: int) -> None:
        self._pool.copy_block(source, target)

    def close(self) -> None:
        self._pool.resize(0)

    def _call_model(self, attend: Callable[[AttentionInputs], torch.Tensor], **inputs: Any) -> Any:
        packed = {"packed_attend": attend, "packed_windows": self._windows}
        return self._model(**inputs, **packed, use_cache=False).logits


def pack(segments: Sequence[Segment]) -> tuple[list[int], list[int], list[int]]:
    """Return the packed row's tokens, their positions, and which of them need logits."""
    tokens: list[int] = []
    positions: list[int] = []
    wanted: list[int] = []
    for segment in segments:
        tokens += segment.token_ids
        positions += range(segment.start, segment.start + len(segment.token_ids))
        wanted += range(len(tokens) - segment.logit_rows, len(tokens))
    return tokens, positions, wanted


def _packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packed_attend: Callable[[AttentionInputs], torch.Tensor],
    packed_windows: Sequence[int | None],
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """transformers calls this, and passes the `packed_` arguments down from `forward`."""
    if attention_mask is not None or others.get("s_aux") is not None:
        raise NotImplementedError("it has its own attention mask, or attention sinks")
    window = packed_windows[module.layer_idx] if packed_windows else None
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return packed_attend(AttentionInputs(query, key, value, scale, window, softcap))[None], None


AttentionInterface.register(_IMPLEMENTATION, _packed_attention)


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
