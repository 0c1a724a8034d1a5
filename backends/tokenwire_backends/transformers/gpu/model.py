"""The packed model on the Triton kernels, with the optimizations that passed their checks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.attention import AttentionInputs
from tokenwire_backends.transformers.batch import ForwardBatch
from tokenwire_backends.transformers.cache import BLOCK_SIZE
from tokenwire_backends.transformers.gpu.attention import PREFILL_SPAN, TritonOperators
from tokenwire_backends.transformers.gpu.compiler import opaque_attention
from tokenwire_backends.transformers.gpu.graphs import DecodeGraphs
from tokenwire_backends.transformers.model import PackedModel
from tokenwire_backends.transformers.ops import Operators
from tokenwire_backends.transformers.verify import TRIAL_SIZES

# This is long enough for several spans, tiles and splits, which a whole model's trial is not.
_CHECKED_LENGTH = 2 * PREFILL_SPAN + 9


class GpuModel(PackedModel):
    operators: TritonOperators
    _graphs: DecodeGraphs | None = None
    _compiling = False

    def patch(self, undo: ExitStack) -> None:
        """Patch the model, and raise if the kernels fail or disagree with plain attention."""
        super().patch(undo)
        if not self.can_truncate:
            raise NotImplementedError("it has recurrent layers")
        self._check_kernels()
        self._attend = opaque_attention(self.operators)

    def resize(self, sizes: Sizes) -> None:
        self._graphs = None  # They hold the addresses of the pool.
        super().resize(sizes)
        # The graphs are tried on the pool that serves, and their padding takes one more block.
        for pool in (self.blocks, self.window_blocks):
            pool.resize(max(pool.size, TRIAL_SIZES.cache_tokens // BLOCK_SIZE) + 1)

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
        with self._compiler_stance():
            self._graphs = DecodeGraphs(self._call, self.operators, self.sizes, vocab_size)
        undo.callback(setattr, self, "_graphs", None)
        return self._graphs.sizes

    def close(self) -> None:
        self._graphs = None
        super().close()

    def _run_on_torch(self, batch: ForwardBatch) -> torch.Tensor:
        # Adapters and images work through Python hooks, which a graph does not replay.
        if self._graphs and batch.is_plain and (logits := self._graphs.run(batch)) is not None:
            return logits
        # Compiled layers would not notice the hooks of a LoRA.
        with self._compiler_stance(has_loras=bool(batch.lora_rows)):
            return super()._run_on_torch(batch)

    def _compiler_stance(self, *, has_loras: bool = False) -> Any:
        stance = "default" if self._compiling else "eager_on_recompile"
        return torch.compiler.set_stance("force_eager" if has_loras else stance)

    @torch.inference_mode()
    def _check_kernels(self) -> None:
        """Compare each layer's attention with torch's in float32, in a prefill and a decode."""
        plain = Operators(torch.float32, self.operators.device)
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.05

        def attend(inputs: AttentionInputs) -> torch.Tensor:
            actual = self.operators.attention(inputs)
            expected = plain.attention(inputs._replace(queries=inputs.queries.float()))
            error = (actual - expected).norm() / expected.norm()
            if not error <= tolerance:
                raise ValueError(f"its attention differs from plain attention by {error:.1%}")
            return actual

        table = range(_CHECKED_LENGTH // BLOCK_SIZE, -1, -1)
        self._attend = attend
        for operators in (self.operators, plain):
            operators.blocks.resize(len(table))
            operators.window_blocks.resize(len(table))
        for ids in (range(_CHECKED_LENGTH - 2), range(_CHECKED_LENGTH - 2, _CHECKED_LENGTH)):
            plain.begin(batch := ForwardBatch([Segment(0, ids.start, ids, 1, block_table=table)]))
            super()._run_on_torch(batch)
