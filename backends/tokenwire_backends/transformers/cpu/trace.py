"""Record what the model's own code does to one token.

Outside attention, a transformer does the same to every token, so one token's operators are the
program for any batch. All their shapes are fixed, and all but the token's values are constants.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tokenwire_backends.transformers.cpu.graph import (
    AttentionOp,
    Buffer,
    Graph,
    LinearOp,
    Op,
    RowOp,
    View,
)
from tokenwire_backends.transformers.cpu.linear import GroupedLinear, NativeLinear
from tokenwire_backends.transformers.kv_pool import AttentionInputs


def trace(
    model: Any, forward: Callable[..., torch.Tensor], example: dict[str, torch.Tensor]
) -> Graph:
    """Return the graph of one token's forward pass.

    `forward` takes the attention function and the model's own arguments, which `example` gives for
    one token. Raise `NotImplementedError` if the model's control flow depends on the token.
    """
    if any(isinstance(module, GroupedLinear) for module in model.modules()):
        raise NotImplementedError("it has a mixture of experts")
    tracer = _Tracer()
    inputs = {name: tracer.define(tensor) for name, tensor in example.items()}
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, NativeLinear):
                hooks.enter_context(layer.register_forward_hook(tracer.linear))
        # In inference mode, operators such as `reshape` would not be broken down.
        with torch.no_grad(), tracer:
            output = tracer.view(forward(tracer.attend, **example).contiguous())
    return Graph(inputs, list(_needed_for(output, tracer.ops))[::-1], output)


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[Op] = []
        # These buffers depend on the token. A key keeps its storage alive, and so stays unique.
        self._varying: dict[torch.UntypedStorage, Buffer] = {}
        self._linears: dict[tuple[View, int, str], LinearOp] = {}

    def define(self, tensor: torch.Tensor) -> View:
        """Give a tensor that depends on the token a new buffer."""
        storage = tensor.untyped_storage()
        self._varying[storage] = Buffer(storage.nbytes() // tensor.itemsize)
        return self.view(tensor)

    def view(self, tensor: torch.Tensor) -> View:
        if buffer := self._varying.get(tensor.untyped_storage()):
            return View(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
        constant = Buffer(tensor.numel(), tensor)
        strides = torch.empty(tensor.shape, device="meta").stride()
        return View(constant, 0, tuple(tensor.shape), strides)

    def linear(
        self, layer: NativeLinear, inputs: tuple[torch.Tensor], output: torch.Tensor
    ) -> None:
        if inputs[0].numel() != layer.in_features:
            raise NotImplementedError("a linear layer sees more than one row for each token")
        source = self.view(inputs[0].contiguous())
        key = (source, inputs[0]._version, layer.format)
        if key not in self._linears:
            self._linears[key] = LinearOp([source])
            self.ops.append(self._linears[key])
        self._linears[key].layers.append(layer)
        self._linears[key].outputs.append(self.define(output))

    def attend(self, inputs: AttentionInputs) -> torch.Tensor:
        queries, keys, values, *_ = inputs
        views = [self.view(tensor.contiguous()) for tensor in (queries, keys, values)]
        output = torch.zeros(*queries.shape[:2], values.shape[2], dtype=queries.dtype)
        self.ops.append(AttentionOp(inputs, views, [self.define(output)]))
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if func.is_view or not any(t.untyped_storage() in self._varying for t in tensors):
            return func(*args, **kwargs)
        if name in _DECOMPOSITIONS:
            with self:
                return _DECOMPOSITIONS[name](*args, **kwargs)
        result = func(*args, **kwargs)
        results = tree_leaves(result)
        if not all(isinstance(each, torch.Tensor) for each in results):
            raise NotImplementedError("its control flow depends on the token")
        arguments = {each.name: each.default_value for each in func._schema.arguments}
        arguments |= dict(zip(list(arguments), args, strict=False)) | kwargs
        arguments = tree_map_only(torch.Tensor, self.view, arguments)
        inputs = [leaf for leaf in tree_leaves(arguments, _is_view) if _is_view(leaf)]
        if func._schema.is_mutable:
            outputs = list(map(self.view, results))
            if any(view.buffer.constant is not None for view in outputs):
                raise NotImplementedError(f"it writes to a constant with {name}")
        elif any(each.untyped_storage() in self._varying for each in results):
            return result  # It is a view that its schema does not declare.
        else:
            outputs = list(map(self.define, results))
        if name == "_to_copy" and tensors[0].is_floating_point() and not result.is_floating_point():
            name = "a conversion to integers"
        self.ops.append(RowOp(name.removesuffix("_"), arguments, inputs, outputs))
        return result


def _is_view(value: object) -> bool:
    return isinstance(value, View)


def _needed_for(result: View, ops: list[Op]) -> Iterator[Op]:
    """Yield the operations that `result` depends on, last first."""
    needed = {result.buffer}
    for op in reversed(ops):
        if any(view.buffer in needed for view in op.outputs):
            needed.update(view.buffer for view in op.inputs)
            yield op


def _layer_norm(
    source: torch.Tensor,
    shape: list[int],
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    epsilon: float,
) -> tuple[torch.Tensor, ...]:
    dimensions = list(range(-len(shape), 0))
    mean = source.mean(dimensions, keepdim=True)
    centred = source - mean
    inverse = (centred.pow(2).mean(dimensions, keepdim=True) + epsilon).rsqrt()
    output = centred * inverse if weight is None else centred * inverse * weight
    return output if bias is None else output + bias, mean, inverse


def _batched_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Compute a `bmm` that is an outer product, as some rotary embeddings write theirs."""
    if left.shape[2] != 1:
        raise NotImplementedError("it has a matrix product outside its linear layers")
    return left * right


_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "native_layer_norm": _layer_norm,
    "bmm": _batched_product,
    "stack": lambda tensors, dim=0: torch.cat([each.unsqueeze(dim) for each in tensors], dim),
}
