"""Run the tokens of many sequences as one packed row, with no padding.

Every layer but attention works token by token, so the model's own code runs on the packed row. Only
attention needs to know where one sequence ends and the next begins, and only it is replaced.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.adapters import Adapters
from tokenwire_backends.transformers.kv_pool import BLOCK_SIZE, AttentionInputs, KvPool
from tokenwire_backends.transformers.mixers import find_mixers
from tokenwire_backends.transformers.model import TorchModel
from tokenwire_backends.transformers.packed_attention import replace_attention
from tokenwire_backends.transformers.vision.features import showing_images


class PackedModel(TorchModel):
    block_size = BLOCK_SIZE

    def __init__(
        self, model: Any, adapters: Adapters, device: torch.device, pool: KvPool, undo: ExitStack
    ) -> None:
        """Change `model` to run packed. Closing `undo` changes it back."""
        if self.can_truncate and (find_mixers(model) or getattr(model, "_is_stateful", False)):
            raise NotImplementedError("it has recurrent layers")
        if self.can_truncate and not model.is_backend_compatible():
            raise NotImplementedError("its attention cannot be replaced")
        self._model = model
        self._adapters = adapters
        self._device = device
        self._pool = pool
        self._attend: Callable[[AttentionInputs], torch.Tensor] = pool.attend
        replace_attention(model, undo)

    @property
    def bytes_per_token(self) -> int:
        return self._pool.bytes_per_token

    def resize(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._pool.resize(sizes.cache_tokens)
        if self.can_truncate:
            # The slot is then ignored. Each cached prefix has a block of its own, so with this many
            # slots they never run out.
            self.spare_slots = self._pool.blocks

    def logits(self, segments: Sequence[Segment]) -> torch.Tensor:
        self._adapters.select(segments)
        with showing_images(self._model, segments):
            return self._run(segments).float()

    def keep_full_attention_causal(self, causal: bool) -> None:
        """Say whether only the layers with a sliding window heed `Segment.bidirectional`."""
        self._pool.causal_without_window = causal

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
        packed = {"packed_attend": attend, "packed_positions": inputs["position_ids"]}
        output = self._model(**inputs, **packed, use_cache=False)
        logits: torch.Tensor = output.logits[0]
        return logits


def pack(segments: Sequence[Segment]) -> tuple[list[int], list[int], list[int]]:
    """Return the packed row's tokens, their positions, and which of them need logits."""
    tokens: list[int] = []
    positions: list[int] = []
    wanted: list[int] = []
    for segment in segments:
        tokens += segment.token_ids
        first = segment.start + segment.position_shift
        positions += range(first, first + len(segment.token_ids))
        wanted += range(len(tokens) - segment.logit_rows, len(tokens))
    return tokens, positions, wanted
