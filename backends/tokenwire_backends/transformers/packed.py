"""Run the tokens of many sequences as one packed row, with no padding.

Every layer but attention works token by token, so the model's own code runs on the packed row. Only
attention needs to know where one sequence ends and the next begins, and only it is replaced.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AttentionInterface

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.adapters import Adapters
from tokenwire_backends.transformers.kv_pool import BLOCK_SIZE, AttentionInputs, KvPool
from tokenwire_backends.transformers.model import TorchModel

_IMPLEMENTATION = "tokenwire_packed"


class PackedModel(TorchModel):
    block_size = BLOCK_SIZE

    def __init__(self, model: Any, adapters: Adapters, device: torch.device, pool: KvPool) -> None:
        self._model = model
        self._adapters = adapters
        self._device = device
        self._pool = pool
        self._attend: Callable[[AttentionInputs], torch.Tensor] = pool.attend
        _mark_windows(model)
        model.set_attn_implementation(_IMPLEMENTATION)

    @property
    def bytes_per_token(self) -> int:
        return self._pool.bytes_per_token

    def resize(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._pool.resize(sizes.cache_tokens)
        # A paged model ignores the slot. Each cached prefix has a block of its own, so with this
        # many slots they never run out.
        self.spare_slots = self._pool.blocks

    def logits(self, segments: Sequence[Segment]) -> torch.Tensor:
        self._adapters.select(segments)
        return self._run(segments).float()

    def copy_block(self, source: int, target: int) -> None:
        self._pool.copy_block(source, target)

    def close(self) -> None:
        self._pool.resize(0)

    def _run(self, segments: Sequence[Segment]) -> torch.Tensor:
        tokens, positions, wanted = pack(segments)
        self._pool.begin(segments)
        return self._call_model(
            self._attend,
            input_ids=torch.tensor([tokens], device=self._device),
            position_ids=torch.tensor([positions], device=self._device),
            logits_to_keep=torch.tensor(wanted, dtype=torch.long, device=self._device),
        )

    def _call_model(
        self, attend: Callable[[AttentionInputs], torch.Tensor], **inputs: Any
    ) -> torch.Tensor:
        output = self._model(**inputs, packed_attend=attend, use_cache=False)
        logits: torch.Tensor = output.logits[0]
        return logits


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
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Run packed attention for transformers, which passes `packed_attend` down from `forward`."""
    if attention_mask is not None:
        raise NotImplementedError("it has its own attention mask")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    inputs = AttentionInputs(query, key, value, scale, module.packed_window, softcap, s_aux)
    return packed_attend(inputs)[None], None


AttentionInterface.register(_IMPLEMENTATION, _packed_attention)


def _mark_windows(model: Any) -> None:
    """Give each module its layer's sliding window, so that layers of one kind look the same.

    Raise for what packing would get wrong only on a long sequence, where the startup check would
    not see it.
    """
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    if not model.is_backend_compatible() or getattr(model, "_is_stateful", False):
        raise NotImplementedError("its attention cannot be replaced")
    if set(kinds or ()) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError("it has layers other than full or sliding attention")
    if getattr(config, "attention_chunk_size", None):
        raise NotImplementedError("it has chunked attention")
    window = getattr(config, "sliding_window", None) or None
    for module in model.modules():
        if not (window and kinds):
            module.packed_window = window
        elif (index := getattr(module, "layer_idx", None)) in range(len(kinds)):
            module.packed_window = window if kinds[index] == "sliding_attention" else None
