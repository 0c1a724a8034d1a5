"""Run a whole step in one call to compiled code."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.adapters import Adapters
from tokenwire_backends.transformers.cpu.attention import NativeKvPool
from tokenwire_backends.transformers.cpu.library import Library
from tokenwire_backends.transformers.cpu.program import BoundProgram, Program
from tokenwire_backends.transformers.cpu.trace import trace
from tokenwire_backends.transformers.packed import PackedModel, pack


class CompiledModel(PackedModel):
    """A model that runs each step as one compiled program.

    A step with a LoRA or an image runs the model's Python code, on the same kernels and KV pool.
    """

    _pool: NativeKvPool

    def __init__(
        self, model: Any, adapters: Adapters, library: Library, pool: NativeKvPool, undo: ExitStack
    ) -> None:
        super().__init__(model, adapters, torch.device("cpu"), pool, undo)
        self._embed = model.get_input_embeddings()
        positions = torch.tensor([[0]])
        example = {"inputs_embeds": self._embed(positions).detach(), "position_ids": positions}
        self._program = Program(trace(model, self._call_model, example), library)

    def resize(self, sizes: Sizes) -> None:
        super().resize(sizes)
        self._step = BoundProgram(self._program, self._pool, sizes.batch_tokens)

    def _run(self, segments: Sequence[Segment]) -> torch.Tensor:
        if self._adapters.lora_selected or any(segment.images for segment in segments):
            return super()._run(segments)
        tokens, positions, wanted = pack(segments)
        # Tokens whose logits are wanted take the first rows, so the last stages skip the others.
        order = [*wanted, *sorted(set(range(len(tokens))).difference(wanted))]
        row_of_token = sorted(range(len(order)), key=order.__getitem__)
        step = self._step
        step.inputs["inputs_embeds"][: len(order)] = self._embed(torch.tensor([tokens]))[0, order]
        step.inputs["position_ids"].numpy()[: len(order), 0] = [positions[token] for token in order]
        step.run(self._pool.describe_batch(segments, row_of_token))
        return step.output[: len(wanted)]

    def close(self) -> None:
        del self._step  # It holds the addresses of the pool.
        super().close()
