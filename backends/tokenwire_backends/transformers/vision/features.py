"""What a model hands its decoder for an image, and how a packed step hands over the same."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch

from tokenwire_backends.runtime.runner import Segment


@dataclass(frozen=True, slots=True)
class Features:
    """The decoder's inputs for the tokens of one image's span."""

    embeddings: torch.Tensor  # These are [token, width].
    positions: torch.Tensor | None  # M-RoPE's positions are [axis, token], and count from 0.
    # Qwen3-VL adds these to the outputs of its first layers. They are [layer, token, width].
    deepstack: torch.Tensor | None

    @classmethod
    def of(cls, arguments: dict[str, Any], tokens: int) -> Self:
        """Read the arguments of a call of the decoder, whose first `tokens` are an image's span."""
        embeddings = arguments["inputs_embeds"][0]
        positions, deepstack = arguments.get("position_ids"), None
        has_axes = positions is not None and positions.dim() == 3
        if layers := arguments.get("deepstack_visual_embeds"):
            deepstack = embeddings.new_zeros(len(layers), *embeddings.shape)
            deepstack[:, arguments["visual_pos_masks"][0]] = torch.stack(layers)
        return cls(
            embeddings[:tokens],
            positions[:, 0, :tokens] if positions is not None and has_axes else None,
            None if deepstack is None else deepstack[:, :tokens],
        )

    @property
    def nbytes(self) -> int:
        return self.embeddings.nbytes + (0 if self.deepstack is None else self.deepstack.nbytes)

    @property
    def position_shift(self) -> int:
        return 0 if self.positions is None else int(self.positions.max()) + 1 - len(self.embeddings)


@contextmanager
def showing_images(model: Any, segments: Sequence[Segment]) -> Iterator[None]:
    """Give the images' features to a forward pass over the segments, packed in one row."""
    with ExitStack() as hooks:
        if any(segment.images for segment in segments):
            step, decoder = _Step(segments), model.get_decoder()
            hooks.enter_context(model.get_input_embeddings().register_forward_hook(step.embed))
            hooks.enter_context(decoder.register_forward_pre_hook(step.arguments, with_kwargs=True))
        yield


class _Step:
    def __init__(self, segments: Sequence[Segment]) -> None:
        # Each image has its rows in the step, the same tokens in its span, and its first position.
        self._images: list[tuple[slice, slice, int, Features]] = []
        self._positions: list[int] = []
        for segment in segments:
            for tokens, image, position in segment.runs():
                rows = slice(len(self._positions), len(self._positions) + len(tokens))
                self._positions += range(position, position + len(tokens))
                if image:
                    own = slice(tokens.start - image.tokens.start, tokens.stop - image.tokens.start)
                    self._images.append((rows, own, position, image.encoded.features))

    def embed(self, _: Any, __: Any, output: torch.Tensor) -> None:
        for rows, own, _position, features in self._images:
            output[0, rows] = features.embeddings[own]

    def arguments(self, _: Any, positional: Any, named: dict[str, Any]) -> tuple[Any, Any]:
        example, tokens = self._images[0][-1], len(self._positions)
        device = example.embeddings.device
        if example.positions is not None:
            axes = torch.tensor(self._positions, device=device).repeat(len(example.positions), 1)
            for rows, own, position, features in self._images:
                assert features.positions is not None
                axes[:, rows] = features.positions[:, own] + position
            named = named | {"position_ids": axes[:, None]}
        if example.deepstack is not None:
            layers, _, width = example.deepstack.shape
            added = example.deepstack.new_zeros(layers, tokens, width)
            for rows, own, _position, features in self._images:
                assert features.deepstack is not None
                added[:, rows] = features.deepstack[:, own]
            everywhere = torch.ones(1, tokens, dtype=torch.bool, device=device)
            named = named | {"visual_pos_masks": everywhere, "deepstack_visual_embeds": [*added]}
        return positional, named
