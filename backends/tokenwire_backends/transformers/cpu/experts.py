"""A mixture of experts on the compiled kernels, which read each chosen expert once for a batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch

from tokenwire_backends.transformers.cpu.linear import GroupedLinear, NativeLinear

_Pack: TypeAlias = Callable[..., NativeLinear]

# Rounding to 8 or 16 bits stays well below this, and a misread layout gives an error near 1.
_TOLERANCE = 0.1


def holds_experts(module: Any) -> bool:
    """Return whether the module has the library's interface for experts, or Llama 4's."""
    return hasattr(module, "has_gate") or type(module).__name__ == "Llama4TextExperts"


def prepack_experts(module: Any, pack: _Pack) -> torch.nn.Module:
    """Return what takes the module's place, and its weights. Raise if the two disagree."""
    kind = _RoutedExperts if hasattr(module, "has_gate") else _MaskedExperts
    experts = kind(module, pack)
    width = experts.up.layers[0].in_features
    rows = torch.randn(2, width, generator=torch.Generator().manual_seed(0))
    inputs = experts.example(rows.to(module.down_proj.dtype))
    expected = module(*inputs).float()
    if not (experts(*inputs) - expected).norm() <= _TOLERANCE * expected.norm():
        raise ValueError("they differ from the model's own")
    # The module lives on in its activation.
    for name in experts.weight_names:
        delattr(module, name)
    return experts


class _Experts(torch.nn.Module):
    def __init__(self, module: Any, pack: _Pack, activate: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        gated, transposed = (getattr(module, name, True) for name in ("has_gate", "is_transposed"))

        def grouped(name: str) -> GroupedLinear:
            weights, biases = getattr(module, name), getattr(module, f"{name}_bias", None)
            biases = [None] * len(weights) if biases is None else biases
            return GroupedLinear(weights.mT if transposed else weights, biases, pack)

        self.weight_names = "gate_up_proj" if gated else "up_proj", "down_proj"
        self.up, self.down = map(grouped, self.weight_names)
        self._count, self._activate = len(self.up.layers), activate

    def _run(self, rows: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Put each row through its chosen expert. The rows must be sorted by that."""
        experts, counts = chosen.unique_consecutive(return_counts=True)
        groups = experts, counts.cumsum(0)
        output: torch.Tensor = self.down(self._activate(self.up(rows, *groups)), *groups)
        return output


class _RoutedExperts(_Experts):
    """Experts that are told which of them each token takes, and with what weights."""

    def __init__(self, module: Any, pack: _Pack) -> None:
        super().__init__(module, pack, module._apply_gate if module.has_gate else module.act_fn)

    def example(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        chosen = torch.tensor([[0, self._count - 1], [self._count - 1, 0]])
        return rows, chosen, rows.new_tensor([[0.25, 0.75]] * 2)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        chosen, order = top_k_index.flatten().long().sort()
        rows = self._run(hidden_states[order // top_k_index.shape[1]], chosen)
        by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(*top_k_index.shape, -1)
        return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


class _MaskedExperts(_Experts):
    """Experts that each get every token, as zeros unless it is theirs. Zeros need no product."""

    def __init__(self, module: Any, pack: _Pack) -> None:
        super().__init__(module, pack, partial(_gate, module.act_fn))

    def example(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (torch.cat([rows, rows.new_zeros(2 * self._count - 2, rows.shape[1])]).roll(-1, 0),)

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        [routed] = hidden_states.abs().amax(1).nonzero(as_tuple=True)
        rows = self._run(hidden_states[routed], routed // (len(hidden_states) // self._count))
        return torch.zeros_like(hidden_states).index_copy_(0, routed, rows.to(hidden_states.dtype))


def _gate(activation: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    gate, up = rows.chunk(2, dim=-1)
    return activation(gate) * up
