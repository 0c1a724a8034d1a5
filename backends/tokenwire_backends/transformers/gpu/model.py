"""The packed model on the Triton kernels, with the optimizations that passed their checks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.adapters import Adapters
from tokenwire_backends.transformers.attention import TorchKvPool
from tokenwire_backends.transformers.gpu.attention import PREFILL_SPAN, TritonKvPool
from tokenwire_backends.transformers.gpu.compiler import opaque_attention
from tokenwire_backends.transformers.gpu.graphs import DecodeGraphs
from tokenwire_backends.transformers.kv_pool import BLOCK_SIZE, AttentionInputs
from tokenwire_backends.transformers.packed import PackedModel
from tokenwire_backends.transformers.trial import TRIAL_SIZES

# This is long enough for several spans, tiles and splits, which a whole model's trial is not.
_CHECKED_LENGTH = 2 * PREFILL_SPAN + 9


class GpuModel(PackedModel):
    _pool: TritonKvPool

    def __init__(
        self, model: Any, adapters: Adapters, device: torch.device, undo: ExitStack
    ) -> None:
        """Wrap the model. Raise if the kernels fail, or if they disagree with plain attention."""
        super().__init__(model, adapters, device, TritonKvPool(model.dtype, device), undo)
        self._attend = opaque_attention(self._pool)
        self._graphs: DecodeGraphs | None = None
        self._compiling = False
        self._check_kernels()

    def resize(self, sizes: Sizes) -> None:
        self._graphs = None  # They hold the addresses of the pool.
        super().resize(sizes)
        # The graphs are tried on the pool that serves, and their padding takes one more block.
        self._pool.resize(max(sizes.cache_tokens, TRIAL_SIZES.cache_tokens) + BLOCK_SIZE)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Allow compiling in this block. Elsewhere, a step that needs new code runs eagerly."""
        self._compiling = True
        try:
            yield
        finally:
            self._compiling = False

    @torch.inference_mode()
    def capture_graphs(self, vocab_size: int, undo: ExitStack) -> Sequence[int]:
        """Return the batch sizes that have a graph."""

        def forward(tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
            return self._call_model(
                self._attend, input_ids=tokens[None], position_ids=positions[None]
            )

        self._adapters.select([])
        with self._compiler_stance():
            self._graphs = DecodeGraphs(forward, self._pool, self.sizes, vocab_size, self._device)
        undo.callback(setattr, self, "_graphs", None)
        return self._graphs.sizes

    def close(self) -> None:
        self._graphs = None
        super().close()

    def _run(self, segments: Sequence[Segment]) -> torch.Tensor:
        # Adapters and images work through Python hooks, which a graph does not replay.
        has_hooks = self._adapters.any_selected or any(segment.images for segment in segments)
        if self._graphs and not has_hooks:
            logits = self._graphs.run(segments)
            if logits is not None:
                return logits
        with self._compiler_stance():
            return super()._run(segments)

    def _compiler_stance(self) -> Any:
        # Compiled layers would not notice the hooks of a LoRA.
        if self._adapters.lora_selected:
            return torch.compiler.set_stance("force_eager")
        return torch.compiler.set_stance("default" if self._compiling else "eager_on_recompile")

    @torch.inference_mode()
    def _check_kernels(self) -> None:
        """Compare each layer's attention with torch's in float32, in a prefill and a decode."""
        plain = TorchKvPool(torch.float32, self._device)
        pools = self._pool, plain
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.05

        def attend(inputs: AttentionInputs) -> torch.Tensor:
            actual = self._pool.attend(inputs)
            expected = plain.attend(inputs._replace(queries=inputs.queries.float()))
            error = (actual - expected).norm() / expected.norm()
            if not error <= tolerance:
                raise ValueError(f"its attention differs from plain attention by {error:.1%}")
            return actual

        table = range(_CHECKED_LENGTH // BLOCK_SIZE, -1, -1)
        for pool in pools:
            pool.resize(len(table) * BLOCK_SIZE)
        for ids in (range(_CHECKED_LENGTH - 2), range(_CHECKED_LENGTH - 2, _CHECKED_LENGTH)):
            for pool in pools:
                pool.begin([Segment(0, ids.start, ids, 0, block_table=table)])
            row = torch.tensor([ids], device=self._device)
            last = torch.tensor([len(ids) - 1], device=self._device)
            self._call_model(attend, input_ids=row, position_ids=row, logits_to_keep=last)
