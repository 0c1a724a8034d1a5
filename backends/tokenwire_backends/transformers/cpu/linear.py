"""Linear layers on the compiled kernels."""

from collections.abc import Sequence

import torch

from tokenwire_backends.transformers.cpu import library as native
from tokenwire_backends.transformers.cpu.compiler import CompileError
from tokenwire_backends.transformers.cpu.library import Library, Rows, Stage
from tokenwire_backends.transformers.cpu.memory import Arena
from tokenwire_backends.transformers.linear import PrepackedLinear

# A correct kernel stays within this relative error for each format.
_TOLERANCES = {"int8": 0.03, "float32": 1e-5, "bfloat16": 1e-5, "float16": 1e-5}


class NativeLinear(PrepackedLinear):
    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        *,
        library: Library,
        arena: Arena,
        quantize: str | None,
    ) -> None:
        super().__init__(weight, bias, dtype)
        self.format = quantize or _narrowest_exact_format(weight)
        self._library = library
        self._kernels = kernels = library.linear(self.format)
        self._groups = -(-self.in_features // kernels.group)
        panels = -(-self.out_features // kernels.panel)
        self._tiles = arena.zeros(panels * self._groups * kernels.tile_bytes)
        if weight.dtype == torch.bfloat16:
            pack, source = kernels.pack_bfloat16, weight.contiguous()
        else:
            pack, source = kernels.pack_float32, weight.float().contiguous()
        pack(source.data_ptr(), *source.shape, self._tiles.data_ptr(), torch.get_num_threads())
        self._padded_bias = torch.zeros(panels * kernels.panel, dtype=torch.float32)
        if bias is not None:
            self._padded_bias[: len(bias)] = bias

    @property
    def prepared_row_bytes(self) -> int:
        """Return how much scratch memory the kernel needs for each row of input."""
        return int(self._groups * self._kernels.input_bytes)

    def stages(
        self, source: Rows, scratch: torch.Tensor, outputs: Sequence[tuple["NativeLinear", Rows]]
    ) -> list[Stage]:
        """Return the stages of one fused projection for layers with this format and input."""
        projections = [
            native.Projection(
                layer._tiles.data_ptr(), layer._padded_bias.data_ptr(), output, layer.out_features
            )
            for layer, output in outputs
        ]
        table = (native.Projection * len(projections))(*projections)
        linear = native.Linear(source, scratch.data_ptr(), self.in_features, len(table), table)
        return [Stage(self._kernels.prepare, linear), Stage(self._kernels.multiply, linear)]

    def multiply(self, rows: torch.Tensor) -> torch.Tensor:
        source = rows.float().contiguous()
        output = torch.empty(len(rows), self.out_features, dtype=torch.float32)
        scratch = torch.empty(len(rows) * self.prepared_row_bytes, dtype=torch.uint8)
        stages = self.stages(Rows.of(source), scratch, [(self, Rows.of(output))])
        native.Pipeline(self._library, stages).run(native.Batch(tokens=len(rows)))
        return output


def check_linear_kernels(library: Library) -> None:
    """Compare each format with torch, on a shape that fills no tile evenly."""
    generator, arena = torch.Generator().manual_seed(0), Arena()
    rows, weight = (torch.randn(count, 150, generator=generator) for count in (11, 70))
    for name, tolerance in _TOLERANCES.items():
        quantize = name if name == "int8" else None
        stored = weight if quantize else weight.to(getattr(torch, name))
        layer = NativeLinear(
            stored, weight[:, 0], torch.float32, library=library, arena=arena, quantize=quantize
        )
        expected = rows @ stored.float().T + weight[:, 0]
        if not (layer(rows) - expected).norm() <= tolerance * expected.norm():
            raise CompileError(f"the compiled {name} kernel gives wrong results")


def _narrowest_exact_format(weight: torch.Tensor) -> str:
    """Return the narrowest format that holds `weight` exactly.

    Most checkpoints have 16 bits, which give float32's results from half the memory reads.
    """
    for name in ("bfloat16", "float16"):
        if weight.to(getattr(torch, name)).to(weight.dtype).equal(weight):
            return name
    return "float32"
