"""A checkpoint's quantized matrix as a `Stored`, which lays out its blocks as they are read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_backends.transformers.cpu.embedding import dequantized
from tokenwire_backends.transformers.cpu.kernels.formats import FORMATS

Bytes: TypeAlias = NDArray[np.uint8]
# This gives rows with a byte for each number. Four bits are unsigned, and eight are signed.
Codes: TypeAlias = Callable[[range], Bytes]


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    format: str
    out_features: int
    in_features: int
    bits: int
    codes: Codes
    scales: Tensor  # This is [band, group], and a band is `band_rows` rows.
    groups: NDArray[np.int64]  # This has the group of each of a row's blocks.
    band_rows: int = 1
    zeros: Codes | None = None  # A row has one for each group.
    input_order: Tensor | None = None  # This brings the columns of each group together.
    tensors: tuple[Tensor, ...] = ()  # These are all that it reads of the mapped file.

    def read(self, rows: range) -> Bytes:
        codes = self.codes(rows)
        if self.input_order is not None:
            codes = codes.take(self.input_order.numpy(), axis=1)
        bands = torch.arange(rows.start, rows.stop) // self.band_rows
        fields = [_bytes_of(self.scales[bands][:, self.groups])]
        if self.zeros:
            fields.append(self.zeros(rows)[:, self.groups])
        fields.append(_paired(codes) if self.bits == 4 else codes)
        shape = len(rows), self.in_features // FORMATS[self.format].depth, -1
        blocks = np.concatenate([each.reshape(shape) for each in fields], axis=2)
        return np.ascontiguousarray(blocks).reshape(len(rows), -1)

    def dequantized(self) -> Tensor:
        weights = dequantized(self)
        return weights if self.input_order is None else weights[:, self.input_order.argsort()]


def _bytes_of(matrix: Tensor) -> Bytes:
    # Unlike `contiguous`, this also sets the stride of a dimension of size 1, as the view needs.
    return matrix.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()


def _paired(codes: Bytes) -> Bytes:
    """Put the second half of each 32 numbers into the high bits of the first half."""
    words = np.ascontiguousarray(codes).view(np.uint64).reshape(-1, 4)
    return np.stack([words[:, n] | words[:, n + 2] << 4 for n in (0, 1)], axis=1).view(np.uint8)


def in_rows(words: Tensor, bits: int) -> Codes:
    """Read a matrix whose elements each hold neighbours in a row, the first in the lowest bits."""

    def read(rows: range) -> Bytes:
        own = _bytes_of(words[rows.start : rows.stop])
        if bits == 4:
            pairs = own.astype(np.uint16)
            own = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
        elif words.dtype == torch.int32:  # Packed bytes are raised by 128.
            own ^= np.uint8(128)
        return own.reshape(len(rows), -1)

    return read


def in_columns(words: Tensor, bits: int, places: tuple[int, ...] | None = None) -> Codes:
    """Read a matrix whose words each hold neighbours in a column, at these `places` of the word."""
    count, read_words = 32 // bits, in_rows(words, bits)

    def read(rows: range) -> Bytes:
        own = range(rows.start // count, -(-rows.stop // count))
        codes = read_words(own).reshape(len(own), -1, count)
        spread = np.stack([codes[..., place] for place in places or range(count)], axis=1)
        return spread.reshape(len(own) * count, -1)[rows.start % count :][: len(rows)]

    return read
