"""Record what the model's own code does to one token.

Outside its operators, a model does the same to every token, so one token's trace is the program
for any batch. All its shapes are fixed, and all but the token's values are constants.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokenwire_backends.transformers.cpu.compiler.rows import OPERATORS, REDUCTIONS, RowOp, View
from tokenwire_backends.transformers.cpu.decompositions import DECOMPOSITIONS
from tokenwire_backends.transformers.cpu.graph import Buffer, Build, Graph, KernelOp
from tokenwire_backends.transformers.cpu.launching import RECORDER, as_array
from tokenwire_backends.transformers.cpu.linear import READABLE_TYPES, PackedLinear
from tokenwire_backends.transformers.cpu.matrices import Packer, Projections

_FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}


def trace(forward: Callable[[dict[str, Tensor]], Tensor], example: dict[str, Tensor]) -> Graph:
    """Return the graph of `forward`, whose inputs `example` gives for one token.

    Raise `NotImplementedError` if it has an operator or a control flow that cannot be compiled.
    """
    tracer = _Tracer()
    inputs = {name: tracer.define(tensor) for name, tensor in example.items()}
    recording = RECORDER.set(tracer.record)
    try:
        # In inference mode, tensors would not count their changes.
        with torch.no_grad(), tracer:
            output = tracer.view(forward(example).contiguous())
    finally:
        RECORDER.reset(recording)
    ops = list(_needed_for(output, tracer.ops))[::-1]
    for op in ops:
        if isinstance(op, RowOp) and op.name not in OPERATORS:
            raise NotImplementedError(f"it uses {op.name}, which has no compiled form")
        for buffer, *_ in op.inputs:
            if (constant := tracer.constants.get(buffer)) is not None:
                # A row function reads 16 bits in place, so an embedding stays in its file.
                stays = isinstance(op, RowOp) and constant.dtype in READABLE_TYPES
                buffer.constant = as_array(
                    (constant if stays else constant.float()).flatten().contiguous()
                )
    return Graph(inputs, ops, output)


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[RowOp | KernelOp] = []
        self.constants: dict[Buffer, Tensor] = {}
        # These buffers depend on the token. A key keeps its storage alive, and so stays unique.
        self._varying: dict[torch.UntypedStorage, Buffer] = {}
        self._products: dict[object, tuple[Projections, KernelOp]] = {}
        self._packer = Packer()

    def define(self, tensor: Tensor) -> View:
        """Mark a tensor as one that depends on the token."""
        storage = tensor.untyped_storage()
        self._varying.setdefault(storage, Buffer(storage.nbytes() // tensor.itemsize))
        return self.view(tensor)

    def varies(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._varying

    def view(self, tensor: Tensor) -> View:
        if buffer := self._varying.get(tensor.untyped_storage()):
            return View(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
        self.constants[constant := Buffer(tensor.numel())] = tensor.detach()
        strides = torch.empty(tensor.shape, device="meta").stride()
        return View(constant, 0, tuple(tensor.shape), strides)

    def record(
        self, build: Build, inputs: list[Tensor], outputs: list[Tensor], writes: bool
    ) -> None:
        if len(inputs[0]) != 1:
            raise NotImplementedError("a layer sees more than one row for each token")
        op = KernelOp(build, [*map(self.view, inputs)], [*map(self.define, outputs)], writes)
        if isinstance(build, Projections):
            # Layers that read the same input become one product.
            key = op.inputs[0], inputs[0]._version, build.matrices[0].format
            first_build, first = self._products.setdefault(key, (build, op))
            if first is not op:
                first_build.matrices += build.matrices
                first.outputs.extend(op.outputs)
                return
        self.ops.append(op)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not any(map(self.varies, tensors)):
            return func(*args, **kwargs)
        with self:  # A decomposition's own calls arrive whole, and `to` would pass for a view.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func.is_view:
            return func(*args, **kwargs)
        if func._schema.is_mutable and not self.varies(args[0]):
            raise NotImplementedError(f"it writes to a constant with {name}")
        with self:
            result = (
                self._as_layer(*args) if name in ("mm", "addmm", "bmm") and not kwargs else None
            )
            if result is None and name in DECOMPOSITIONS:
                result = DECOMPOSITIONS[name](*args, **kwargs)
            if result is not None:
                return args[0].copy_(result) if func._schema.is_mutable else result
        result = func(*args, **kwargs)
        if isinstance(result, tuple | list):
            raise NotImplementedError(f"it uses {name}, which has no compiled form")
        if not isinstance(result, Tensor):
            raise NotImplementedError("its control flow depends on the token")
        if self.varies(result) and not func._schema.is_mutable:
            return result  # It is a view that its schema does not declare.
        values = {each.name: each.default_value for each in func._schema.arguments}
        values |= dict(zip(list(values), args, strict=False)) | kwargs
        arguments = list(values.values())
        if name in _FILLS:
            name, arguments = "clone", [result.clone()]
        elif name == "copy":
            name, arguments = "clone", arguments[1:2]
        elif name in REDUCTIONS:
            arguments = arguments[:1]
        elif name.startswith(("bitwise", "logical")) and {t.dtype for t in tensors} != {torch.bool}:
            name += " of numbers"
        elif values.get("rounding_mode") or any(each.is_complex() for each in tensors):
            name += " with rounding or complex numbers"
        elif name == "_to_copy" and result.dtype == torch.bool:
            name, arguments = "ne", [args[0], 0]
        elif name == "_to_copy" and args[0].is_floating_point() and not result.is_floating_point():
            name, arguments = "trunc", arguments[:1]
        frozen = tuple(map(self._frozen, arguments))
        output = self.define(result)
        if name != "new_empty" and result.numel():
            self.ops.append(RowOp(name, frozen, output))
        return result

    def _frozen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.view(value)
        # No row function reads a dtype or a device, and a pickled one would import torch.
        if type(value).__module__ == "torch":
            return str(value)
        return tuple(map(self._frozen, value)) if isinstance(value, list) else value

    def _as_layer(self, *operands: Tensor) -> Tensor | None:
        """Run a product of one token with a constant, as a router has, on the linear kernel."""
        *bias, left, right = operands
        if not self.varies(left) and right.numel() == right.shape[-2] > 1:
            product = self._as_layer(*bias, right.mT, left.mT)
            return None if product is None else product.mT
        if self.varies(right) or not left.numel() == left.shape[-1] > 1:
            return None
        recording = RECORDER.set(None)  # Packing checks its kernel by running it.
        layer = PackedLinear(right.reshape(right.shape[-2:]).T, None, self._packer)
        RECORDER.reset(recording)
        return layer.forward(left) + bias[0] if bias else layer.forward(left)


def _needed_for(result: View, ops: list[RowOp | KernelOp]) -> Iterator[RowOp | KernelOp]:
    """Yield the operations that `result` or the cache depends on, last first."""
    needed = {result.buffer}
    for op in reversed(ops):
        writes_cache = isinstance(op, KernelOp) and op.writes_cache
        if writes_cache or any(view.buffer in needed for view in op.outputs):
            needed.update(view.buffer for view in op.inputs)
            yield op
