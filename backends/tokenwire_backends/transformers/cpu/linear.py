"""Linear layers on the CPU's kernels."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenwire_backends.errors import LoadError
from tokenwire_backends.transformers.cpu.compiler.arguments import Array
from tokenwire_backends.transformers.cpu.compiler.isa import IS_MODERN, PANEL
from tokenwire_backends.transformers.cpu.embedding import dequantized
from tokenwire_backends.transformers.cpu.kernels.formats import FLOAT_FORMATS, FORMATS, Format
from tokenwire_backends.transformers.cpu.launching import as_array, launch
from tokenwire_backends.transformers.cpu.matrices import PackedMatrix, Packer, Projections
from tokenwire_backends.transformers.cpu.stored import Stacked, Stored

Weight: TypeAlias = Tensor | Stored  # This is [out, in].
READABLE_TYPES = (torch.bfloat16, *[torch.float16] * IS_MODERN, torch.float32)
_CHECKED: set[Format] = set()


class TensorRows(NamedTuple):
    """A tensor as a `Stored`."""

    tensor: Tensor
    release: Callable[[Tensor], None]

    @property
    def format(self) -> str:
        return "bfloat16" if self.tensor.dtype == torch.bfloat16 else "float32"

    @property
    def out_features(self) -> int:
        return len(self.tensor)

    @property
    def in_features(self) -> int:
        return self.tensor.shape[1]

    def read(self, rows: range) -> Array:
        self.release(self.tensor[: rows.start])  # Rows are packed in order.
        own = self.tensor[rows.start : rows.stop].to(getattr(torch, self.format))
        return as_array(own.contiguous()).view(np.uint8)


def as_stored(weight: Weight, packer: Packer) -> Stored:
    return TensorRows(weight, packer.release) if isinstance(weight, Tensor) else weight


def format_for(weights: Iterable[Weight], quantize: str | None) -> Format:
    """Return a file's own format, the quantized one, or the narrowest that is exact.

    Most checkpoints have 16 bits, which give float32's results from half the memory reads.
    """
    types = list(READABLE_TYPES)
    for weight in weights:
        if not isinstance(weight, Tensor):
            return _checked(FORMATS[weight.format], weight)
        if quantize:
            return _checked(FORMATS[quantize])
        if weight.dtype in types[:-1]:
            types = [weight.dtype]
            break
        types[:-1] = [each for each in types[:-1] if weight.to(each).to(weight).equal(weight)]
    return _checked(FORMATS[str(types[0]).removeprefix("torch.")])


def padded(bias: Tensor | None, out_features: int) -> Array:
    """Return a bias as float32, in whole panels."""
    bias = torch.zeros(out_features) if bias is None else bias
    return as_array(pad(bias.float(), (0, -out_features % PANEL)))


class PackedLinear(torch.nn.Module):
    """A linear layer whose weights are in the kernel's layout. The model computes in `dtype`."""

    tied_table: Tensor | None = None

    def __init__(
        self,
        weight: Weight,
        bias: Tensor | None,
        packer: Packer,
        dtype: torch.dtype = torch.float32,
        format: Format | None = None,
        input_order: Tensor | None = None,
    ) -> None:
        """With `input_order`, the weight's column `n` takes the input feature `input_order[n]`."""
        super().__init__()
        stored = as_stored(weight, packer)
        self.out_features, self.in_features = stored.out_features, stored.in_features
        self.format, self._dtype = format or format_for([weight], packer.quantize), dtype
        self.bias = None if bias is None else bias.detach().to(dtype)
        tiles, self._input_order = packer.store(self.format, stored), input_order
        self.matrix = PackedMatrix(self.format, tiles, padded(bias, self.out_features))

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features)
        if self._input_order is not None:
            rows = torch.embedding(rows.T, self._input_order).T
        output = launch(Projections([self.matrix]), [rows], [self.out_features])
        return output.to(inputs.dtype).view(*inputs.shape[:-1], self.out_features)

    @cached_property
    def weight(self) -> Tensor:
        """Return a plain copy, for the few models that read a weight and never call its layer."""
        if self.tied_table is not None:
            return self.tied_table.to(self._dtype)
        bias = torch.from_numpy(self.matrix.bias[: self.out_features])
        return (self.forward(torch.eye(self.in_features)) - bias).T.to(self._dtype)


def _checked(format: Format, stored: Stored | None = None) -> Format:
    """Compare the format's product with torch's, on a shape that fills no tile evenly.

    The check at start would miss a fault here, since its plain forward pass has these layers too.
    """
    if format in _CHECKED:
        return format
    generator = torch.Generator().manual_seed(0)
    if stored:
        sample: Weight = Stacked((stored,), np.arange(70) % stored.out_features)
    else:  # Every format of floats holds these exactly.
        sample = torch.randn(70, 150, generator=generator).mul(16).round().bfloat16()
    weight = sample.float() if isinstance(sample, Tensor) else dequantized(sample)
    if not weight.isfinite().all():
        raise LoadError("the model's weights are damaged; download or convert it again")
    rows = torch.randn(41, weight.shape[1], generator=generator)
    layer = PackedLinear(sample, weight[:, 0], Packer(), format=format)
    expected = rows @ weight.T + weight[:, 0]
    actual = torch.cat([layer(each) for each in rows.split([1, 2, 38])])
    tolerance = 1e-5 if format.name in FLOAT_FORMATS else 0.03
    if not (actual - expected).norm() <= tolerance * expected.norm():
        hint = "set TOKENWIRE_ISA=portable, and report this"
        raise LoadError(f"the {format.name} kernel gives wrong results on this CPU; {hint}")
    _CHECKED.add(format)
    return format
