"""Pack a model that has recurrent layers, with or without attention layers between them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.adapters import Adapters
from tokenwire_backends.transformers.cpu.library import Library
from tokenwire_backends.transformers.cpu.mixers import NativeMixer
from tokenwire_backends.transformers.kv_pool import KvPool, copy_rows
from tokenwire_backends.transformers.mixers import Mixer, Step, TorchMixer, find_mixers
from tokenwire_backends.transformers.packed import PackedModel


class HybridModel(PackedModel):
    """A model whose KV is paged as usual, and whose slots each hold a recurrent state."""

    can_truncate = False
    shares_blocks = True

    def __init__(
        self,
        model: Any,
        adapters: Adapters,
        device: torch.device,
        pool: KvPool,
        undo: ExitStack,
        library: Library | None = None,
    ) -> None:
        """With a `library`, each mixer for which it has the kernels runs on them."""
        adapters.select([])
        tokens = torch.tensor([[1, 2]], device=device)
        with torch.inference_mode():
            # The library's own cache shows the shape of each state.
            examples = model(input_ids=tokens, use_cache=True).cache.layers
            chunk = model.get_input_embeddings()(tokens)
        self._mixers: list[Mixer] = []
        for module in find_mixers(model):
            example = examples[module.layer_idx]
            mixer: Mixer = (
                NativeMixer(module, example, library)
                if library and NativeMixer.covers(module, example)
                else TorchMixer(module, example, adapters, chunk)
            )
            undo.callback(setattr, module, "forward", module.forward)
            module.forward = mixer.forward
            self._mixers.append(mixer)
        self.bytes_per_slot = sum(state[0].nbytes for state in self._states())
        super().__init__(model, adapters, device, pool, undo)

    def resize(self, sizes: Sizes) -> None:
        super().resize(sizes)
        for mixer in self._mixers:
            mixer.resize(sizes.slots + self.spare_slots)

    @torch.inference_mode()
    def copy(self, source: int, target: int, length: int) -> None:
        copy_rows(self._states(), source, target)

    def truncate(self, slot: int, length: int) -> None:
        raise ValueError("a recurrent state cannot be truncated")

    def close(self) -> None:
        super().close()
        for mixer in self._mixers:
            mixer.resize(0)

    def _run(self, segments: Sequence[Segment]) -> torch.Tensor:
        # A state is cleared when a sequence starts in its slot, so `free` has nothing to do.
        for segment in segments:
            if not segment.start:
                torch._foreach_zero_([state[segment.slot] for state in self._states()])
        step = Step(segments, self._device)
        for mixer in self._mixers:
            mixer.step = step
        return super()._run(segments)

    def _states(self) -> list[torch.Tensor]:
        return [state for mixer in self._mixers for state in mixer.states]
