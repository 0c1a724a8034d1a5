"""What a model hands its decoder for an image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:  # A compiled program runs without it.
    import torch


@dataclass(frozen=True, slots=True)
class Features:
    """The decoder's inputs for the tokens of one image's span, or of a soft prompt."""

    embeddings: torch.Tensor  # These are [token, width].
    positions: torch.Tensor | None = None  # M-RoPE's positions are [token, axis], and count from 0.
    # Qwen3-VL adds these to the outputs of its first layers. They are [token, layer, width].
    deepstack: torch.Tensor | None = None

    @classmethod
    def of(cls, arguments: dict[str, Any], tokens: int) -> Self:
        """Read the arguments of a call of the decoder, whose first `tokens` are an image's span."""
        embeddings = arguments["inputs_embeds"][0]
        positions, deepstack = arguments.get("position_ids"), None
        has_axes = positions is not None and positions.dim() == 3
        if layers := arguments.get("deepstack_visual_embeds"):
            deepstack = embeddings.new_zeros(len(embeddings), len(layers), embeddings.shape[1])
            for index, layer in enumerate(layers):
                deepstack[arguments["visual_pos_masks"][0], index] = layer
        return cls(
            embeddings[:tokens],
            positions[:, 0, :tokens].T if positions is not None and has_axes else None,
            None if deepstack is None else deepstack[:tokens],
        )

    @property
    def nbytes(self) -> int:
        return self.embeddings.nbytes + (0 if self.deepstack is None else self.deepstack.nbytes)

    @property
    def position_shift(self) -> int:
        return 0 if self.positions is None else int(self.positions.max()) + 1 - len(self.embeddings)
