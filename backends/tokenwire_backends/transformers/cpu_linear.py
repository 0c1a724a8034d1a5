"""Linear layers on oneDNN, with the weights laid out for it once.

Torch's default for float32 on x86 is a general matrix product, which is up to three times slower
on the few rows of a decoding step.
"""

import platform
from functools import cached_property
from typing import Any

import torch

_TYPICAL_ROWS = 16


class OneDnnLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear, *, tied: bool) -> None:
        """A `tied` weight keeps its layout, since a second copy would cost more than it saves."""
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.bias = linear.bias
        weight = linear.weight.detach()
        self._weight = (
            weight if tied else torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        )

    @cached_property
    def weight(self) -> torch.Tensor:
        """For the few models that read a layer's weight instead of calling the layer."""
        return self._weight.to_dense()

    def forward(self, rows: torch.Tensor) -> Any:
        if not rows.numel():
            return rows.new_empty(*rows.shape[:-1], self.out_features)
        return torch.ops.mkldnn._linear_pointwise(rows, self._weight, self.bias, "none", [], "")


def use_onednn(model: Any) -> None:
    """Replace the model's plain float32 linear layers, one at a time so that memory stays level."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return
    embeddings = model.get_input_embeddings().weight
    for name in [name for name, layer in model.named_modules() if _is_plain_linear(layer)]:
        linear = model.get_submodule(name)
        model.set_submodule(name, OneDnnLinear(linear, tied=linear.weight is embeddings))


def _is_plain_linear(layer: torch.nn.Module) -> bool:
    return (
        type(layer) is torch.nn.Linear
        and layer.weight.dtype == torch.float32
        and layer.weight.is_cpu
    )
