"""What takes the place of a linear layer on a CPU, and the layers that need no compiler."""

import platform
from abc import ABC, abstractmethod
from functools import cache, cached_property
from typing import Any

import torch
from torch.nn.functional import linear, pad

# int8 weights are widened this many rows at a time, so that the copy stays in the CPU's cache.
_CHUNK_ROWS = 256
_TYPICAL_ROWS = 16
_ROTATED_GROUP = 64


class PrepackedLinear(torch.nn.Module, ABC):
    """A linear layer whose weights are in a kernel's own layout. The model computes in `dtype`."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.to(dtype)
        self._dtype = dtype

    @abstractmethod
    def multiply(self, rows: torch.Tensor) -> torch.Tensor:
        """Apply the layer to a matrix with at least one row."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        shape = (*inputs.shape[:-1], self.out_features)
        if not inputs.numel():
            return inputs.new_empty(shape)
        return self.multiply(inputs.reshape(-1, self.in_features)).to(inputs.dtype).view(shape)

    @cached_property
    def weight(self) -> torch.Tensor:
        """Return a plain copy, for the few models that read a weight and never call its layer."""
        columns = self.multiply(torch.eye(self.in_features))
        return (columns if self.bias is None else columns - self.bias).T.to(self._dtype)


class OneDnnLinear(PrepackedLinear):
    """A float32 layer on oneDNN, up to three times as fast as torch's default on a few rows."""

    AVAILABLE = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight, bias, dtype)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)

    def multiply(self, rows: torch.Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(rows, self._weight, self.bias, "none", [], "")


class TorchInt8Linear(PrepackedLinear):
    """A layer that quantizes as the compiled kernel does, and widens weights for each product."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight, bias, dtype)
        self._chunks = []
        for chunk in weight.split(_CHUNK_ROWS):
            groups = _rotated_groups(chunk)
            scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
            self._chunks.append(((groups / scales).round().to(torch.int8), scales))

    def multiply(self, rows: torch.Tensor) -> torch.Tensor:
        rotated = _rotated_groups(rows).flatten(1)
        weights = (values.float().mul_(scales).flatten(1) for values, scales in self._chunks)
        output = torch.cat([linear(rotated, chunk) for chunk in weights], dim=1)
        return output if self.bias is None else output + self.bias


def _rotated_groups(rows: torch.Tensor) -> torch.Tensor:
    padded = pad(rows.float(), (0, -rows.shape[1] % _ROTATED_GROUP))
    return torch.matmul(padded.unflatten(1, (-1, _ROTATED_GROUP)), _hadamard())


@cache
def _hadamard() -> torch.Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < _ROTATED_GROUP:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix.div(_ROTATED_GROUP**0.5)
