"""Compile the decoder layers with `torch.compile`, which fuses the operators between the products.

Layers of one kind share one compiled function for any number of tokens, so compiling takes as long
for a deep model as for a shallow one. Attention stays outside, as an opaque operator.
"""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from tokenwire_backends.transformers.attention import AttentionInputs
from tokenwire_backends.transformers.ops import Operators

# An operator's arguments cannot be objects, so it finds its owner by name.
_OWNERS: WeakValueDictionary[str, Operators] = WeakValueDictionary()


def keep_compiled_code_in(folder: Path | None) -> None:
    folder = folder or Path(tempfile.mkdtemp())
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")


def compile_layers(model: Any, undo: ExitStack) -> None:
    """Wrap the decoder layers, so that each kind of layer is compiled at its next call."""
    import torch._inductor.config

    # Each worker would be a process with its own copy of torch, for a handful of kernels.
    torch._inductor.config.compile_threads = 1
    # A symbolic float would be a tensor on the host, which a CUDA graph cannot read.
    torch._dynamo.config.specialize_float = True
    layers = [
        each
        for each in model.get_decoder().modules()
        if isinstance(each, GradientCheckpointingLayer)
    ]
    if not layers:
        raise NotImplementedError("it does not mark its decoder layers")
    for layer in layers:
        layer.forward = torch.compile(layer.forward, fullgraph=True, dynamic=True)
        undo.callback(delattr, layer, "forward")


def opaque_attention(operators: Operators) -> Callable[[AttentionInputs], torch.Tensor]:
    """Wrap their attention so that the compiler calls it and does not look inside."""
    name = hex(id(operators))
    _OWNERS[name] = operators

    def attend(inputs: AttentionInputs) -> torch.Tensor:
        output: torch.Tensor = _attend(name, *inputs)
        return output

    return attend


@torch.library.custom_op("tokenwire::attend", mutates_args=())
def _attend(
    owner: str,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    sinks: torch.Tensor | None,
    chunk: int | None,
) -> torch.Tensor:
    inputs = AttentionInputs(queries, keys, values, scale, window, soft_cap, sinks, chunk)
    return _OWNERS[owner].attention(inputs)


@_attend.register_fake
def _(_: str, queries: torch.Tensor, __: Any, values: torch.Tensor, *___: Any) -> torch.Tensor:
    return queries.new_empty(*queries.shape[:2], values.shape[2])
