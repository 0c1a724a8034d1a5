"""How each method of quantization stores a matrix.

A layer's own tensors say whether and how it is quantized, so no list of ignored layers is read.
All that the kernels would not apply raises `NotImplementedError`, with a clause that says what.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tokenwire_backends.transformers.cpu.kernels import checkpoint_formats as formats
from tokenwire_backends.transformers.loading.quantized.matrix import (
    Codes,
    QuantizedMatrix,
    in_columns,
    in_rows,
)

Settings: TypeAlias = dict[str, Any]
# A reader removes the tensors that it uses from those of one layer, which lack the layer's name.
Reader: TypeAlias = Callable[[dict[str, Tensor]], QuantizedMatrix | None]

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def reader_for(settings: Settings) -> Reader:
    _require(not settings.get("dequantize"), "its configuration asks to dequantize it")
    for key in ("transform_config", "rotation", "adapter", "is_marlin_format"):
        _require(not settings.get(key), f"it sets {key}")
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    _require(sparsity == "dense", f"it has the sparse format {sparsity}")
    return METHODS[settings["quant_method"]](settings)


def mxfp4(codes: Tensor, exponents: Tensor) -> QuantizedMatrix:
    rows, blocks = exponents.shape
    _require(codes.dtype == exponents.dtype == torch.uint8, "its 4-bit floats are not MXFP4")
    _require(codes.shape == (rows, 16 * blocks), "its scales do not fit its weights")
    own = in_rows(codes, 4), exponents, np.arange(blocks)
    return QuantizedMatrix("MXFP4", rows, 32 * blocks, 4, *own, tensors=(codes, exponents))


def _gptq(settings: Settings) -> Reader:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    _require(layout in ("gptq", "gptq_v2"), f"it has the layout {layout}")

    def read(layer: dict[str, Tensor]) -> QuantizedMatrix | None:
        if "qweight" not in layer:
            return None
        words, zeros, scales = (layer.pop(key).T for key in ("qweight", "qzeros", "scales"))
        _require(words.dtype == zeros.dtype == torch.int32, "its words do not have 32 bits")
        # The configuration may give some layers another number of bits.
        bits = 32 * len(zeros) // len(words)
        _require(bits in (4, 8), f"its weights have {bits} bits")
        _require(zeros.shape[1] == scales.shape[1], "its zero points do not fit its scales")
        groups = layer.pop("g_idx") if settings.get("desc_act") else layer.pop("g_idx", None)
        ones = (2**32 - 1) // (2**bits - 1)
        if layout == "gptq":  # It lowers each zero point by 1, and a 0 borrows from its neighbour.
            zeros = zeros + ones
        middles = (ones << bits - 1) - 2**32
        is_centred = settings.get("sym", True) and bool((zeros == middles).all())
        return _matrix(
            (len(words), words.shape[1] * 32 // bits),
            bits,
            words,
            in_rows(words, bits),
            scales,
            zeros=None if is_centred else in_columns(zeros, bits),
            block=(1, settings.get("group_size")),
            groups=groups,
        )

    return read


def _awq(settings: Settings) -> Reader:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    _require(layout == "gemm" and settings.get("backend") != "llm-awq", "its layout is not gemm")
    _require(settings.get("bits", 4) == 4, f"its weights have {settings.get('bits')} bits")

    def read(layer: dict[str, Tensor]) -> QuantizedMatrix | None:
        if "qweight" not in layer:
            return None
        words, zeros, scales = (layer.pop(key).T for key in ("qweight", "qzeros", "scales"))
        _require(words.dtype == zeros.dtype == torch.int32, "its words do not have 32 bits")
        fits = scales.shape == (8 * len(zeros), zeros.shape[1])
        _require(fits, "its zero points do not fit its scales")
        codes, points = (in_columns(each, 4, _AWQ_PLACES) for each in (words, zeros))
        shape, block = (8 * len(words), words.shape[1]), (1, settings.get("group_size"))
        return _matrix(shape, 4, words, codes, scales, zeros=points, block=block)

    return read


def _fp8(settings: Settings) -> Reader:
    def read(layer: dict[str, Tensor]) -> QuantizedMatrix | None:
        if "weight" not in layer or layer["weight"].dtype != torch.float8_e4m3fn:
            return None
        # In spite of its name, `weight_scale_inv` multiplies the weights as the other does.
        scales = layer.pop("weight_scale" if "weight_scale" in layer else "weight_scale_inv")
        weights, block = layer.pop("weight"), settings.get("weight_block_size")
        return _matrix(weights.shape, 8, weights, in_rows(weights, 8), scales, block=block)

    return read


def _compressed_tensors(settings: Settings) -> Reader:
    groups = (settings.get("config_groups") or {}).values()
    schemes = [each["weights"] for each in groups if each.get("weights")]
    for bits in {each.get("num_bits", 8) for each in schemes}:
        _require(bits in (4, 8), f"its weights have {bits} bits")
    blocks = {tuple(each["block_structure"]) for each in schemes if each.get("block_structure")}
    _require(len(blocks) <= 1, "its blocks have several shapes")
    needed = {
        "weight_zero_point": all(not each.get("symmetric", True) for each in schemes),
        "weight_g_idx": all(each.get("actorder") in (True, "group", "dynamic") for each in schemes),
    }
    _require(bool(schemes), "its weights are not quantized")
    return partial(_read_compressed, next(iter(blocks), None), needed)


def _read_compressed(
    block: tuple[int, int] | None, needed: dict[str, bool], layer: dict[str, Tensor]
) -> QuantizedMatrix | None:
    if "weight_packed" in layer:
        weights = layer.pop("weight_packed")
    elif "weight" in layer and (layer["weight"].itemsize == 1 or "weight_scale" in layer):
        weights = layer.pop("weight")
    else:
        return None
    scales, shape, bits = layer.pop("weight_scale"), tuple(weights.shape), 8
    if weights.dtype == torch.uint8:
        return mxfp4(weights, scales)
    if weights.dtype == torch.int32:
        shape = tuple(layer.pop("weight_shape").tolist())
        bits = 32 * weights.shape[-1] // shape[-1]
        fits = bits in (4, 8) and weights.shape == (shape[0], shape[-1] * bits / 32)
        _require(fits, "its packed weights do not have their stated shape")
    else:
        kind = str(weights.dtype).removeprefix("torch.")
        _require(kind in ("int8", "float8_e4m3fn"), f"its weights are stored as {kind}")
    points, groups = (
        layer.pop(key) if must else layer.pop(key, None) for key, must in needed.items()
    )
    zeros = None
    if points is not None and points.dtype == torch.int32:
        fits = points.shape == (-(-len(scales) * bits // 32), scales.shape[-1])
        _require(fits and len(scales) == shape[0], "its zero points do not fit its scales")
        zeros = in_columns(points, bits)
    elif points is not None and (needed["weight_zero_point"] or points.float().any()):
        fits = points.dtype == torch.int8 and points.numel() == scales.numel()
        _require(fits and weights.dtype != torch.float8_e4m3fn, "its zero points are not integers")
        raised = points.reshape(len(_as_grid(scales)), -1) + (8 if bits == 4 else 0)
        zeros = in_rows(raised.expand(shape[0], -1), 8)
    if groups is not None and groups.min() < 0:  # The order was never set.
        groups = None
    codes = in_rows(weights, bits)
    return _matrix(shape, bits, weights, codes, scales, zeros=zeros, block=block, groups=groups)


def _matrix(
    shape: tuple[int, ...],
    bits: int,
    weights: Tensor,
    codes: Codes,
    scales: Tensor,
    *,
    zeros: Codes | None = None,
    block: tuple[int, Any] | None = None,
    groups: Tensor | None = None,
) -> QuantizedMatrix:
    """`block` is the stated shape of what shares a scale, and `groups` has each column's group."""
    _require(len(shape) == 2 and scales.dim() <= 2, "it stacks quantized matrices in one tensor")
    (height, width), scales = shape, _as_grid(scales)
    scale_type = str(scales.dtype).removeprefix("torch.")
    _require(scale_type in formats.SCALE_TYPES, f"its scales are stored as {scale_type}")
    band_rows, group_size = block or (None, None)
    if groups is None:
        columns = np.arange(width) // _span(width, scales.shape[1], group_size)
    else:
        columns = groups.long().numpy()
        fits = columns.shape == (width,) and 0 <= columns.min() <= columns.max() < scales.shape[1]
        _require(fits, "its order of inputs does not fit its scales")
    order = None
    if (np.diff(columns) < 0).any():
        order = columns.argsort(kind="stable")
        columns = columns[order]
    edges = np.append(np.flatnonzero(np.diff(columns)) + 1, width)
    depth = next((each for each in formats.DEPTHS if not (edges % each).any()), 0)
    _require(depth > 0, "its groups are not multiples of 32 weights")
    kind: type[formats.ScaledFormat] = formats.Float8
    if weights.dtype != torch.float8_e4m3fn:
        kinds = {4: (formats.Int4, formats.ShiftedInt4), 8: (formats.Int8, formats.ShiftedInt8)}
        kind = kinds[bits][zeros is not None]
    return QuantizedMatrix(
        kind(depth, scale_type).name,
        height,
        width,
        bits,
        codes,
        scales,
        groups=columns[::depth].copy(),
        band_rows=_span(height, len(scales), band_rows),
        zeros=zeros,
        input_order=None if order is None else torch.from_numpy(order),
        tensors=(weights, scales),
    )


def _as_grid(scales: Tensor) -> Tensor:
    return scales if scales.dim() == 2 else scales.reshape(-1, 1)


def _span(length: int, count: int, stated: int | None) -> int:
    """Return how many neighbours share each of `count` scales. A stated span may be cut short."""
    if stated and -(-length // stated) == count:
        return stated
    _require(length % count == 0, "its scales do not fit its weights")
    return length // count


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise NotImplementedError(otherwise)


METHODS: dict[str, Callable[[Settings], Reader]] = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda _: lambda layer: None,  # It quantizes only stacks of experts.
}
