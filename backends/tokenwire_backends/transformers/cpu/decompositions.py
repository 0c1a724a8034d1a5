"""ATen operators in terms of simpler ones. Each returns `None` where it is simple enough itself."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor


def _reduction(
    name: str,
    combine: Callable[..., Tensor],
    x: Tensor,
    dim: Any = None,
    keepdim: bool = False,
    **_: Any,
) -> Tensor | None:
    """Only a reduction that keeps the last dimension is compiled as such."""
    axes = sorted({axis % x.dim() for axis in dim or range(x.dim())}, reverse=True)
    if axes == [x.dim() - 1] and keepdim:
        return None
    for axis in axes:
        is_last = axis == x.dim() - 1
        x = getattr(x, name)(axis, True) if is_last else reduce(combine, x.split(1, axis))
    return (x if keepdim else x.squeeze(tuple(axes))).clone()


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    total = x.sum(dim, keepdim)
    return total / (x.numel() // total.numel())


def _variance(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Tensor:
    total = (x - x.mean(dim, True)).pow(2).sum(dim, keepdim)
    return total / (x.numel() // total.numel() - (1 if correction is None else correction))


def _layer_norm(
    x: Tensor, shape: list[int], weight: Any, bias: Any, epsilon: float
) -> tuple[Tensor, ...]:
    axes = list(range(-len(shape), 0))
    centred = x - (mean := x.mean(axes, keepdim=True))
    inverse = (centred.pow(2).mean(axes, keepdim=True) + epsilon).rsqrt()
    output = centred * inverse if weight is None else centred * inverse * weight
    return output if bias is None else output + bias, mean, inverse


def _softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    weights = (x - x.amax(dim, True)).exp()
    return weights / weights.sum(dim, True)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


def _power(x: Any, exponent: Any) -> Tensor | None:
    powers = {1: torch.clone, 2: lambda x: x * x, 3: lambda x: x * x * x, -1: torch.reciprocal}
    power: Any = (powers | {0.5: torch.sqrt, -0.5: torch.rsqrt}).get(exponent)
    return power(x) if power else None


def _concatenation(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [each for each in tensors if each.numel()]
    shape, sizes = list(parts[0].shape), [each.shape[dim] for each in parts]
    shape[dim], dtype = sum(sizes), reduce(torch.promote_types, (each.dtype for each in parts))
    # The sum is never computed. It only makes the new tensor one that depends on the token.
    corners = (each[(slice(1),) * each.dim()] for each in parts)
    output = reduce(torch.add, corners).new_empty(shape, dtype=dtype)
    for target, part in zip(output.split(sizes, dim), parts, strict=True):
        target.copy_(part)
    return output


def _repeat(x: Tensor, counts: list[int]) -> Tensor:
    x = x[(None,) * (len(counts) - x.dim())]
    for axis, count in enumerate(counts):
        x = torch.cat([x] * count, axis) if count > 1 else x
    return x.clone()


def _small_product(left: Tensor, right: Tensor) -> Tensor:
    """Add up outer products. Rotary embeddings have one, and Gemma 3n a few."""
    if left.shape[-1] > 16:
        raise NotImplementedError("it has a large matrix product outside its linear layers")
    return reduce(torch.add, map(torch.mul, left.split(1, -1), right.split(1, -2)))


def _top_k(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any
) -> tuple[Tensor, Tensor]:
    """Of equal values, the first wins."""
    rest, values, indices = (x if largest else -x).movedim(dim, -1), [], []
    places = torch.arange(rest.shape[-1])
    for _rank in range(k):
        values.append(rest.amax(-1, True))
        indices.append(-torch.where(rest == values[-1], -places, -len(places)).amax(-1, True))
        rest = torch.where(places == indices[-1], -torch.inf, rest)
    best, chosen = (torch.cat(each, -1).movedim(-1, dim) for each in (values, indices))
    return best if largest else -best, chosen


def _largest(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return (
        x.amax() if dim is None else tuple(y if keepdim else y.squeeze(dim) for y in x.topk(1, dim))
    )


def _hits(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return whether each index names each place along `dim`, as [..., index, place]."""
    return index.movedim(dim, -1)[..., None] == torch.arange(x.shape[dim])


def _gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    chosen = torch.where(_hits(x, dim, index), x.movedim(dim, -1)[..., None, :], 0)
    return chosen.sum(-1).movedim(-1, dim)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    result = x.movedim(dim, -1)
    for place, hit in enumerate(_hits(x, dim, index).unbind(-2)):
        is_tensor = isinstance(source, Tensor)
        result = torch.where(
            hit, source.movedim(dim, -1)[..., place, None] if is_tensor else source, result
        )
    return result.movedim(-1, dim)


def _rows_of_table(table: Tensor, indices: list[Any]) -> Tensor | None:
    if len(indices) > 1 or indices[0].dtype != torch.long:
        return None
    rows = torch.embedding(table.reshape(len(table), -1), indices[0])
    return rows.view(*indices[0].shape, *table.shape[1:])


def _masked_put(
    x: Tensor, indices: list[Any], value: Tensor, accumulate: bool = False
) -> Tensor | None:
    is_fill = len(indices) == 1 and indices[0].dtype == torch.bool and not value.dim()
    return (
        torch.where(indices[0], value, x)
        if is_fill and indices[0].shape == x.shape and not accumulate
        else None
    )


def _complex(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack([real, imaginary], -1))


def _complex_product(left: Tensor, right: Any) -> Tensor | None:
    """Llama 4 rotates its keys and queries as complex numbers."""
    if not left.is_complex():
        return None
    a, b = torch.view_as_real(left).unbind(-1)
    if not (isinstance(right, Tensor) and right.is_complex()):
        return _complex(a * right, b * right)
    c, d = torch.view_as_real(right).unbind(-1)
    return _complex(a * c - b * d, a * d + b * c)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "sum": partial(_reduction, "sum", torch.add),
    "amax": partial(_reduction, "amax", torch.maximum),
    "mean": _mean,
    "var": _variance,
    "std": lambda *given, **named: _variance(*given, **named).sqrt(),
    "native_layer_norm": _layer_norm,
    "_softmax": _softmax,
    "softplus": _softplus,
    "pow": _power,
    "cat": _concatenation,
    "stack": lambda tensors, dim=0: torch.cat([each.unsqueeze(dim) for each in tensors], dim),
    "repeat": _repeat,
    **dict.fromkeys(("mm", "bmm"), _small_product),
    "topk": _top_k,
    "max": _largest,
    "addcmul": lambda x, y, z, value=1: x + (y * z if value == 1 else y * z * value),
    "minimum": lambda x, y: torch.where(y < x, y, x),
    "expm1": lambda x: x.exp() - 1,
    "index": _rows_of_table,
    "gather": _gather,
    "scatter": _scatter,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "index_put": _masked_put,
    "polar": lambda size, angle: _complex(size * angle.cos(), size * angle.sin()),
    "mul": _complex_product,
}
