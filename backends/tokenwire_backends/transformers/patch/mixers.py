"""Run a model's recurrent layers on a packed row.

A mixer is the part of such a layer that looks at earlier tokens: a short convolution, often
followed by a state-space model or linear attention. The library keeps both in functions of their
own, so that a kernel can replace them. The rest of a mixer works token by token.
"""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from tokenwire_backends.transformers.ops import Operators

# This is set during a packed forward pass. At other times the library's functions are its own.
IN_USE: ContextVar[Operators | None] = ContextVar("operators", default=None)
_CONVOLUTION = "causal_conv1d_forward"


def replace_mixers(model: Any) -> bool:
    """Return whether the model has mixers. Raise if one keeps a state that we would not."""
    mixers = {
        type(module)
        for module in model.modules()
        if hasattr(module, "layer_idx")
        and any(isinstance(child, torch.nn.Conv1d) for child in module.children())
    }
    for kind in mixers:
        forward = inspect.unwrap(kind.forward)
        names, library = set(forward.__code__.co_names), sys.modules[forward.__module__]
        calls = names & _REPLACEMENTS.keys()
        if _CONVOLUTION not in calls or ("get_recurrent_state" in names and len(calls) == 1):
            raise NotImplementedError(f"it has recurrent layers of the kind {kind.__name__}")
        for name in calls:
            if getattr(own := getattr(library, name), "func", None) is not _either:
                setattr(library, name, partial(_either, own, _REPLACEMENTS[name]))
    return bool(mixers)


def _either(own: Callable[..., Any], ours: Callable[..., Any], *given: Any, **named: Any) -> Any:
    operators = IN_USE.get()
    return ours(operators, *given, **named) if operators else own(*given, **named)


def _convolution(operators: Operators, conv: Any, inputs: Tensor, *_: Any, **named: Any) -> Tensor:
    activation = named.get("activation")
    weights = conv.weight[:, 0].T.float()
    bias = weights.new_zeros(conv.out_channels) if conv.bias is None else conv.bias.float()
    output = operators.convolution(inputs[0].T, weights, bias)
    return (ACT2FN[activation](output) if activation else output).to(inputs.dtype).T[None]


def _delta_rule(
    operators: Operators, *tensors: Tensor, g: Tensor, beta: Tensor, **named: Any
) -> Any:
    queries, keys, values, logs, rates = (each[0].float() for each in (*tensors, g, beta))
    if named.get("use_qk_l2norm_in_kernel"):
        queries, keys = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (queries, keys))
    logs = logs.reshape(*rates.shape, -1, 1)  # Kimi has a decay for each feature of a key.
    output = operators.recurrence(queries * keys.shape[-1] ** -0.5, keys, values, logs, rates)
    return output.to(tensors[2].dtype)[None], output.new_empty(0)


def _mamba_2(operators: Operators, module: Any, *given: Any, **_: Any) -> Tensor:
    """Run Mamba 2's scan, whose B and C are the keys and queries of linear attention."""
    x, b, c, dt, _cache = given
    inputs = x[0].float().unflatten(-1, (module.num_heads, -1))
    keys, queries = (each[0].float().unflatten(-1, (module.n_groups, -1)) for each in (b, c))
    steps = softplus(dt[0].float() + module.dt_bias).clamp(*module.time_step_limit)[..., None]
    logs = steps * -module.A_log.float().exp()[:, None]
    output = operators.recurrence(queries, keys, inputs * steps, logs[..., None])
    return output.addcmul(inputs, module.D[:, None]).flatten(1)[None]


def _mamba(operators: Operators, module: Any, *given: Any, **_: Any) -> Tensor:
    """Run Mamba's scan as one head, in which each element of the state has its own decay."""
    x, dt, b, c, gate, _cache = given
    inputs, steps, gates = (each[0].T.float()[:, None] for each in (x, dt, gate))
    keys, queries = (each[0].float()[:, None] for each in (b, c))
    steps = softplus(steps if module.dt_proj.bias is None else steps + module.dt_proj.bias)
    logs = steps[:, None] * -module.A_log.float().exp().T.contiguous()
    output = operators.recurrence(queries, keys, inputs * steps, logs).addcmul(inputs, module.D)
    return (output * torch.nn.functional.silu(gates))[:, 0].T[None]


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    _CONVOLUTION: _convolution,
    "mamba_scan_forward": _mamba,
    "mamba2_scan_forward": _mamba_2,
    **dict.fromkeys(("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"), _delta_rule),
}
