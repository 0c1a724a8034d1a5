"""Make one matrix product of the linear layers that read the same input, such as Q, K and V."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear


def fuse_projections(model: Any, forward: Callable[[], object], undo: ExitStack) -> None:
    """Fuse the layers that share an input. `forward` runs the model once to find them."""
    for names in _readers_of_one_input(model, forward):
        layers = [model.get_submodule(name) for name in names]
        product = _FusedProduct(layers)
        for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
            undo.callback(model.set_submodule, name, layer)
            model.set_submodule(name, _Projection(layer, product, index))


def _readers_of_one_input(model: Any, forward: Callable[[], object]) -> list[list[str]]:
    """Group the layers that are called just once, with the same tensor, in the order of calling."""
    calls: list[tuple[str, torch.Tensor, tuple[object, ...]]] = []

    def record(name: str, layer: Any, inputs: tuple[torch.Tensor]) -> None:
        # The parent is part of the key, so that a group never spans two compiled layers.
        kind = (name.rpartition(".")[0], layer.bias is None, layer.weight.dtype)
        calls.append((name, inputs[0], kind))

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if type(layer) is torch.nn.Linear:
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        forward()
    names = [name for name, _, _ in calls]
    groups: dict[tuple[object, ...], list[str]] = {}
    for name, source, kind in calls:
        if names.count(name) == 1:
            groups.setdefault((id(source), *kind), []).append(name)
    return [group for group in groups.values() if len(group) > 1]


class _FusedProduct(torch.nn.Module):
    """The joined weights of a group. Its layers keep views of them, so nothing is held twice."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.widths = [layer.out_features for layer in layers]
        self.weight = self._join([layer.weight for layer in layers])
        biases = [layer.bias for layer in layers if layer.bias is not None]
        self.bias = self._join(biases) if biases else None
        self.outputs: tuple[torch.Tensor, ...] = ()

    def _join(self, parts: list[torch.Tensor]) -> torch.nn.Parameter:
        joined = torch.cat([part.detach() for part in parts])
        for part, view in zip(parts, joined.split(self.widths), strict=True):
            part.data = view
        return torch.nn.Parameter(joined, requires_grad=False)


class _Projection(torch.nn.Module):
    """One layer of a fused group. The first computes all outputs, and the last releases them."""

    def __init__(self, layer: Any, product: _FusedProduct, index: int) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.product, self.index = product, index

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        product = self.product
        if self.index == 0:
            product.outputs = linear(inputs, product.weight, product.bias).split(product.widths, -1)
        output = product.outputs[self.index]
        if self.index == len(product.widths) - 1:
            product.outputs = ()
        return output
