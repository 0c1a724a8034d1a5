"""Linear layers on the compiled kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tokenwire_backends.transformers.cpu import library as native
from tokenwire_backends.transformers.cpu.compiler import CompileError
from tokenwire_backends.transformers.cpu.library import Library, Rows, Stage
from tokenwire_backends.transformers.cpu.memory import Arena, Tiles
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
        exact_format: str | None = None,
    ) -> None:
        super().__init__(weight, bias, dtype)
        self.format = quantize or exact_format or _narrowest_exact_format(weight)
        self._library = library
        self._kernels = kernels = library.linear(self.format)
        self._groups = -(-self.in_features // kernels.group)
        panels = -(-self.out_features // kernels.panel)

        def pack(part: range, address: int) -> None:
            rows = weight[part.start * kernels.panel : part.stop * kernels.panel]
            if rows.dtype == torch.bfloat16:
                kernel, source = kernels.pack_bfloat16, rows.contiguous()
            else:
                kernel, source = kernels.pack_float32, rows.float().contiguous()
            kernel(source.data_ptr(), *source.shape, address, torch.get_num_threads())

        panel_bytes = self._groups * kernels.tile_bytes
        self.tiles = list(arena.store(panels, panel_bytes, pack, weights=weight.numel()))
        self._padded_bias = torch.zeros(panels * kernels.panel, dtype=torch.float32)
        if bias is not None:
            self._padded_bias[: len(bias)] = bias

    @property
    def prepared_row_bytes(self) -> int:
        """Return how much scratch memory the kernel needs for each row of input."""
        return int(self._groups * self._kernels.input_bytes)

    def projection(self, tiles: Tiles, output: Rows) -> native.Projection:
        """Describe the outputs that `tiles` give. If those are offloaded, they have no address."""
        first, stop = (end * self._kernels.panel for end in (tiles.panels.start, tiles.panels.stop))
        bias = self._padded_bias[first:]
        own = Rows((output.data or 0) + first * bias.itemsize, output.stride)
        address = None if tiles.memory is None else tiles.memory.data_ptr()
        return native.Projection(
            address, bias.data_ptr(), own, min(stop, self.out_features) - first
        )

    def stages(
        self, source: Rows, scratch: torch.Tensor, outputs: Sequence[tuple["NativeLinear", Rows]]
    ) -> list[Stage]:
        """Return the stages of one fused projection for layers with this format and input."""

        def linear(projections: list[native.Projection]) -> native.Linear:
            table = (native.Projection * len(projections))(*projections)
            return native.Linear(source, scratch.data_ptr(), self.in_features, len(table), table)

        parts = [
            (t.fetch, layer.projection(t, rows)) for layer, rows in outputs for t in layer.tiles
        ]
        resident, multiply = linear([p for fetch, p in parts if not fetch]), self._kernels.multiply
        return [
            Stage(self._kernels.prepare, resident),
            *([Stage(multiply, resident)] if resident.projection_count else []),
            *(Stage(multiply, linear([p]), fetch=fetch) for fetch, p in parts if fetch),
        ]

    def multiply(self, rows: torch.Tensor) -> torch.Tensor:
        source = rows.float().contiguous()
        output = torch.empty(len(rows), self.out_features, dtype=torch.float32)
        scratch = torch.empty(len(rows) * self.prepared_row_bytes, dtype=torch.uint8)
        stages = self.stages(Rows.of(source), scratch, [(self, Rows.of(output))])
        native.Pipeline(self._library, stages).run(native.Batch(tokens=len(rows)))
        return output


class GroupedLinear(torch.nn.Module):
    """Layers of one shape, such as a projection of each expert. A row goes through one of them."""

    def __init__(
        self,
        weights: torch.Tensor,
        biases: Sequence[torch.Tensor | None],
        pack: Callable[..., NativeLinear],
    ) -> None:
        """`weights` is [layer, out, in]. `pack` makes a layer from a weight and a bias."""
        super().__init__()
        exact_format = _narrowest_exact_format(weights)
        layers = [
            pack(*each, exact_format=exact_format) for each in zip(weights, biases, strict=True)
        ]
        self.layers: Any = torch.nn.ModuleList(layers)
        self._table = (native.Projection * len(layers))(
            *(each.projection(each.tiles[0], Rows()) for each in layers)
        )

    def forward(
        self, rows: torch.Tensor, choices: torch.Tensor, ends: torch.Tensor
    ) -> torch.Tensor:
        """Put each group of rows through the layer in `choices`. Both tensors are of int64."""
        first = self.layers[0]
        # The kernel checks no address, and a fault there would end the process.
        if not all(0 <= choice < len(self._table) for choice in choices.tolist()):
            raise ValueError("a row is routed to a layer that is not there")
        source = rows.float().contiguous()
        output = torch.empty(len(rows), first.out_features, dtype=torch.float32)
        scratch = torch.empty(len(rows) * first.prepared_row_bytes, dtype=torch.uint8)
        linear = native.Linear(
            Rows.of(source), scratch.data_ptr(), first.in_features, len(self._table), self._table
        )
        groups = choices.data_ptr(), ends.data_ptr(), len(choices)
        grouped = native.GroupedLinear(linear, Rows.of(output), *groups)
        kernels = first._kernels
        stages = [Stage(kernels.prepare, linear), Stage(kernels.multiply_groups, grouped)]
        native.Pipeline(first._library, stages).run(native.Batch(tokens=len(rows)))
        return output


def check_linear_kernels(library: Library) -> None:
    """Compare each format with torch, on a shape that fills no tile evenly."""
    generator, arena = torch.Generator().manual_seed(0), Arena()
    rows, weight = (torch.randn(count, 150, generator=generator) for count in (11, 70))
    for name, tolerance in _TOLERANCES.items():
        quantize = name if name == "int8" else None
        stored = weight if quantize else weight.to(getattr(torch, name))
        pack = partial(
            NativeLinear, dtype=torch.float32, library=library, arena=arena, quantize=quantize
        )
        expected = rows @ stored.float().T + weight[:, 0]
        # The first four rows go through the negated layer.
        pair = GroupedLinear(torch.stack([stored, -stored]), [weight[:, 0], -weight[:, 0]], pack)
        grouped = pair(rows, torch.tensor([1, 0]), torch.tensor([4, len(rows)]))
        results = torch.stack([pair.layers[0](rows), torch.cat([-grouped[:4], grouped[4:]])])
        if not (results - expected).norm(dim=(1, 2)).max() <= tolerance * expected.norm():
            raise CompileError(f"the compiled {name} kernel gives wrong results")


def _narrowest_exact_format(weight: torch.Tensor) -> str:
    """Return the narrowest format that holds `weight` exactly.

    Most checkpoints have 16 bits, which give float32's results from half the memory reads.
    """
    for name in ("bfloat16", "float16"):
        if weight.to(getattr(torch, name)).to(weight.dtype).equal(weight):
            return name
    return "float32"
