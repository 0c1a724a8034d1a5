"""Read rows of a matrix where its file keeps them, so that only those in use are resident."""

from functools import partial

import torch
from torch import Tensor

from tokenwire_backends.transformers.cpu.kernels import linear
from tokenwire_backends.transformers.cpu.kernels.formats import FORMATS
from tokenwire_backends.transformers.cpu.launching import kernels, launch
from tokenwire_backends.transformers.cpu.matrices import typed_rows
from tokenwire_backends.transformers.cpu.stored import Stored


class StoredTable:
    """A function from ids to rows of float32."""

    def __init__(self, table: Stored) -> None:
        self._width = table.in_features
        self._build = kernels(
            [linear.look_up],
            "ids output",
            format=FORMATS[table.format],
            table=partial(typed_rows, table, range(table.out_features)),
            table_rows=table.out_features,
            width=table.in_features,
        )

    def __call__(self, ids: Tensor) -> Tensor:
        return launch(self._build, [ids.reshape(-1, 1)], [self._width]).view(*ids.shape, -1)


def dequantized(matrix: Stored) -> Tensor:
    return StoredTable(matrix)(torch.arange(matrix.out_features))
