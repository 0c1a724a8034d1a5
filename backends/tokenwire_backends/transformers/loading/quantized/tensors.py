"""Find the quantized matrices among a checkpoint's tensors."""

import logging
from collections import defaultdict
from typing import NamedTuple, TypeAlias

from safetensors import safe_open
from torch import Tensor

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.checkpoint import Checkpoint, reading
from tokenwire_backends.transformers.loading.quantized.matrix import QuantizedMatrix
from tokenwire_backends.transformers.loading.quantized.methods import METHODS, mxfp4, reader_for

log = logging.getLogger(__name__)

# A list has a matrix for each expert, and stands for a parameter that is [expert, in, out].
Quantized: TypeAlias = QuantizedMatrix | list[QuantizedMatrix]

# These say how another engine would round a layer's inputs and outputs.
_ACTIVATIONS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")


class QuantizedTensors(NamedTuple):
    weights: dict[str, Quantized]  # Each has the name that its floats would have in the file.
    parts: set[str]  # These are the names of the tensors that they stand for.


def find_quantized(checkpoint: Checkpoint) -> QuantizedTensors | None:
    """Return `None` unless the kernels can take all that the checkpoint has quantized."""
    if checkpoint.quantization not in METHODS:
        return None
    with reading(checkpoint.name, "weights"):
        try:
            return _find(checkpoint)
        except NotImplementedError as error:
            log.warning(
                "transformers must load this %s model, since %s", checkpoint.quantization, error
            )
            return None


def _find(checkpoint: Checkpoint) -> QuantizedTensors:
    if getattr(checkpoint.config, "rescale_every", 0):  # RWKV has this.
        raise NotImplementedError("it changes its weights as it runs")
    read, found = reader_for(checkpoint.quantization_config), QuantizedTensors({}, set())
    for name, layer in _layers(checkpoint).items():
        keys = set(layer)
        try:
            for key in [key.removesuffix("_blocks") for key in keys if key.endswith("_blocks")]:
                codes, exponents = layer.pop(f"{key}_blocks"), layer.pop(f"{key}_scales")
                experts = zip(codes.flatten(2), exponents, strict=True)
                found.weights[f"{name}.{key}"] = [mxfp4(*each) for each in experts]
            matrix = read(layer)
        except KeyError as error:
            what = f"{checkpoint.name} lacks {name}.{error.args[0]}, a part of its weights"
            raise LoadError(f"{what}; download or save it again") from error
        if matrix:
            if matrix.input_order is not None and ".experts." in name:
                raise NotImplementedError("each expert orders its inputs in its own way")
            found.weights[f"{name}.weight"] = matrix
            found.parts.update(f"{name}.{key}" for key in _ACTIVATIONS)
        for key, tensor in layer.items():
            if tensor.itemsize == 1 and tensor.dim() > 1:
                raise NotImplementedError(f"the layout of {name}.{key} is not known")
        found.parts.update(f"{name}.{key}" for key in keys - set(layer))
    if not found.weights:
        raise NotImplementedError("none of its tensors has that method's layout")
    return found


def _layers(checkpoint: Checkpoint) -> dict[str, dict[str, Tensor]]:
    """Map the files, and return each layer's tensors by the last part of their names."""
    layers: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for path in checkpoint.weights:
        if path.suffix != ".safetensors":
            raise NotImplementedError("its weights are not in safetensors")
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                layer, _, key = name.rpartition(".")
                layers[layer][key] = file.get_tensor(name)
    return layers
