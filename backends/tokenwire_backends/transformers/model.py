"""Run the tokens of many sequences as one packed row, with no padding.

All but a few operators work token by token, so the model's own code runs on the packed row. Only
those operators need to know where one sequence ends and the next begins.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from tokenwire_backends.runtime.host_sampling import LogitsModel
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sequence import EncodedImage, PlacedImage
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.attention import AttentionInputs
from tokenwire_backends.transformers.batch import Adapters, ForwardBatch
from tokenwire_backends.transformers.device import fatal_device_errors
from tokenwire_backends.transformers.ops import Operators
from tokenwire_backends.transformers.paged import Footprint, PagedModel
from tokenwire_backends.transformers.patch.attention import replace_attention
from tokenwire_backends.transformers.patch.hooks import hooked
from tokenwire_backends.transformers.patch.mixers import IN_USE, replace_mixers
from tokenwire_backends.transformers.vision.features import Features


class TorchModel(LogitsModel):
    """A model whose logits stay on its device until the host's sampler asks for them."""

    def __init__(
        self, model: Any, operators: Operators, adapters: Adapters, image: Features | None
    ) -> None:
        """`image` is any that the model has encoded, if it takes images."""
        self._model, self.operators, self._adapters, self._image = model, operators, adapters, image

    @abstractmethod
    def memory(self) -> Footprint:
        """Return what a slot and a token take, once a batch has run."""

    @abstractmethod
    def resize(self, sizes: Sizes) -> None:
        """Take these sizes, and drop all that the cache holds."""

    @abstractmethod
    def logits(self, segments: Sequence[Segment]) -> torch.Tensor:
        """Return the logits of `forward` as a float32 tensor. Call this in inference mode."""

    @torch.inference_mode()
    def forward(self, segments: Sequence[Segment]) -> Logits:
        with fatal_device_errors():
            logits: Logits = self.logits(segments).cpu().numpy()
        return logits


class PackedModel(PagedModel, TorchModel):
    _attend: Callable[[AttentionInputs], torch.Tensor] | None = None  # This may wrap the operator.

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.blocks, self.states = self.operators.blocks, self.operators.states
        self.window_blocks = self.operators.window_blocks

    def patch(self, undo: ExitStack) -> None:
        """Change the model to run packed. Closing `undo` changes it back."""
        self.can_truncate = not replace_mixers(self._model)
        if self.can_truncate and getattr(self._model, "_is_stateful", False):
            raise NotImplementedError("it has recurrent layers")
        if self.can_truncate and not self._model.is_backend_compatible():
            raise NotImplementedError("its attention cannot be replaced")
        replace_attention(self._model, undo)

    def compile(self) -> None:
        """Trace one token that has all that any token can have, and run that from now on."""
        from tokenwire_backends.transformers.cpu.program import Program
        from tokenwire_backends.transformers.cpu.trace import trace

        self.operators.begin(batch := self._example())
        self.program = Program(trace(self._call, batch.inputs(self.operators.device, self._image)))

    def logits(self, segments: Sequence[Segment]) -> torch.Tensor:
        return self.run(ForwardBatch(segments, self._adapters)).float()

    def run(self, batch: ForwardBatch) -> torch.Tensor:
        """Return the batch's wanted rows of output. They are valid until the next call."""
        self.begin(batch)
        if not self.program:
            return self._run_on_torch(batch)
        given = {name: each.float().numpy() for name, each in batch.overrides(self._image).items()}
        return torch.from_numpy(
            self.program.run(batch, given, self.operators.causal_without_window)
        )

    def _example(self) -> ForwardBatch:
        segment = Segment(0, 0, [0], 1, next(iter(self._adapters.loras), ""), [0])
        prompts = (Features(prompt) for prompt in self._adapters.soft_prompts.values())
        if features := self._image or next(prompts, None):
            segment.place([PlacedImage(range(1), 0, EncodedImage(features, 0))])
        return ForwardBatch([segment], self._adapters)

    def _run_on_torch(self, batch: ForwardBatch) -> torch.Tensor:
        self.operators.begin(batch)
        wanted = torch.tensor(batch.wanted, dtype=torch.long, device=self.operators.device)
        return self._call(batch.inputs(self.operators.device, self._image), logits_to_keep=wanted)

    def _call(self, inputs: dict[str, torch.Tensor], **others: Any) -> torch.Tensor:
        packed = {
            "packed_attend": self._attend or self.operators.attention,
            "packed_positions": inputs["position_ids"],
        }
        packing = IN_USE.set(self.operators)
        try:
            with hooked(self._model, self.operators, self._adapters.layers, inputs) as arguments:
                outputs = self._model(**arguments, **packed, **others, use_cache=False)
        finally:
            IN_USE.reset(packing)
        rows: torch.Tensor = outputs[0][0]
        return rows
