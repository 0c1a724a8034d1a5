"""Linear layers on the CPU's kernels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenwire_backends.errors import LoadError
from tokenwire_backends.transformers.cpu.compiler.isa import IS_MODERN, PANEL
from tokenwire_backends.transformers.cpu.compiler.jit import Stage, batch_arguments, stage
from tokenwire_backends.transformers.cpu.graph import Temporaries, Temporary, launch
from tokenwire_backends.transformers.cpu.kernels import linear as kernels
from tokenwire_backends.transformers.cpu.kernels.formats import FORMATS, GROUP, Format
from tokenwire_backends.transformers.cpu.memory import Arena, Tiles
from tokenwire_backends.transformers.cpu.threads import Pipeline

READABLE_TYPES = (torch.bfloat16, *[torch.float16] * IS_MODERN, torch.float32)
_WEIGHTS_AT_A_TIME = 2**24


@dataclass
class Packer:
    """Where packed weights go, and in which format."""

    quantize: str | None = None
    arena: Arena = field(default_factory=Arena)
    release: Callable[[Tensor], None] = lambda _: None  # This is told what has been read.
    weights: int = 0  # This many have been packed.

    def format_for(self, weights: Iterable[Tensor]) -> Format:
        """Return the quantized format, or else the narrowest that holds the weights exactly.

        Most checkpoints have 16 bits, which give float32's results from half the memory reads.
        """
        if self.quantize:
            return _checked(FORMATS[self.quantize])
        types = list(READABLE_TYPES)
        for weight in weights:
            if weight.dtype in types[:-1]:
                types = [weight.dtype]
                break
            types[:-1] = [each for each in types[:-1] if weight.to(each).to(weight).equal(weight)]
        return _checked(FORMATS[str(types[0]).removeprefix("torch.")])

    def pack(self, format: Format, weight: Tensor, tiles: Tensor) -> None:
        """Write a matrix, as [out, in], into zeroed `tiles`."""
        panels = max(_WEIGHTS_AT_A_TIME // weight.shape[1] // PANEL, 1)
        targets = tiles.split(panels * panel_bytes(format, weight.shape[1]))
        for rows, target in zip(weight.split(panels * PANEL), targets, strict=False):
            source = (rows if rows.dtype == torch.bfloat16 else rows.float()).contiguous()
            shape = {"out_features": len(rows), "in_features": rows.shape[1]}
            packing = stage(kernels.pack, format=format, weights=source, tiles=target, **shape)
            Pipeline([packing]).run(batch_arguments())
            self.release(rows)
        self.weights += weight.numel()


def panel_bytes(format: Format, in_features: int) -> int:
    return -(-in_features // GROUP) * format.tile_bytes


def padded(bias: Tensor | None, out_features: int) -> Tensor:
    """Return a bias as float32, in whole panels."""
    bias = torch.zeros(out_features) if bias is None else bias.detach()
    return pad(bias.float(), (0, -out_features % PANEL))


class PackedLinear(torch.nn.Module):
    """A linear layer whose weights are in the kernel's layout. The model computes in `dtype`."""

    tied_table: Tensor | None = None

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        packer: Packer,
        dtype: torch.dtype = torch.float32,
        format: Format | None = None,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.format, self._dtype = format or packer.format_for([weight]), dtype
        self.bias = None if bias is None else bias.detach().to(dtype)
        self.padded_bias = padded(bias, self.out_features)

        def pack(part: range, tiles: Tensor) -> None:
            packer.pack(self.format, weight[part.start * PANEL : part.stop * PANEL], tiles)

        size = -(-self.out_features // PANEL), panel_bytes(self.format, self.in_features)
        self.tiles = list(packer.arena.store(*size, pack, weights=weight.numel()))

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features)
        output = launch(Projections([self]), [rows], [self.out_features])
        return output.to(inputs.dtype).view(*inputs.shape[:-1], self.out_features)

    @cached_property
    def weight(self) -> Tensor:
        """Return a plain copy, for the few models that read a weight and never call its layer."""
        if self.tied_table is not None:
            return self.tied_table.to(self._dtype)
        columns = self.forward(torch.eye(self.in_features)) - self.padded_bias[: self.out_features]
        return columns.T.to(self._dtype)


@dataclass
class Projections:
    """Layers of one format that read one input. Calling this builds their stages."""

    layers: list[PackedLinear]

    def __call__(self, temporaries: Temporaries, inputs: Tensor, *outputs: Tensor) -> list[Stage]:
        format, groups = self.layers[0].format, -(-inputs.shape[1] // GROUP)
        prepared = temporaries["prepared", Temporary(groups * format.input_words), len(inputs)]
        bind = partial(stage, format=format, prepared=prepared, groups=groups)
        stages = [bind(kernels.prepare, inputs=inputs, in_features=inputs.shape[1])]
        # All resident tiles are one product, and each offloaded chunk is another.
        products: dict[Any, list[tuple[Tiles, dict[str, Any]]]] = {}
        for layer, output in zip(self.layers, outputs, strict=True):
            for part in layer.tiles:
                own = slice(part.panels.start * PANEL, part.panels.stop * PANEL)
                fields = part.memory, layer.padded_bias[own], output[:, own], len(output[0, own])
                projection = dict(zip(kernels.Projection._fields, fields, strict=True))
                products.setdefault(part.fetch, []).append((part, projection))
        for fetch, parts in products.items():
            panels = sum(len(part.panels) for part, _ in parts)
            product = bind(kernels.multiply, panels=panels, projections=[each for _, each in parts])
            stages.append(product._replace(fetch=fetch))
        return stages


@cache
def _checked(format: Format) -> Format:
    """Compare the format's product with torch's, on a shape that fills no tile evenly.

    The check at start would miss a fault here, since its plain forward pass has these layers too.
    """
    generator = torch.Generator().manual_seed(0)
    rows, weight = (torch.randn(count, 150, generator=generator) for count in (41, 70))
    weight = weight.mul(16).round().bfloat16()  # Every format of floats holds these exactly.
    layer = PackedLinear(weight, weight[:, 0], Packer(), format=format)
    expected = rows @ weight.float().T + weight[:, 0]
    actual = torch.cat([layer(each) for each in rows.split([1, 2, 38])])
    tolerance = 0.03 if format.name == "int8" else 1e-5
    if not (actual - expected).norm() <= tolerance * expected.norm():
        hint = "set TOKENWIRE_ISA=portable, and report this"
        raise LoadError(f"the {format.name} kernel gives wrong results on this CPU; {hint}")
    return format
