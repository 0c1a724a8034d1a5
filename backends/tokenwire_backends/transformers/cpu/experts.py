"""A mixture of experts on the compiled kernels, which read each chosen expert once for a batch."""

from collections.abc import Callable
from typing import Any

import torch

from tokenwire_backends.transformers.cpu.linear import GroupedLinear, NativeLinear


class NativeExperts(torch.nn.Module):
    """What replaces a module that describes its weights by the library's interface for experts."""

    @staticmethod
    def covers(module: Any) -> bool:
        described = hasattr(module, "has_gate") and hasattr(module, "is_transposed")
        return described and not getattr(module, "has_post_expert_norm", False)

    def __init__(self, module: Any, pack: Callable[..., NativeLinear]) -> None:
        """Take the weights out of `module`, of which only the activation stays in use."""
        super().__init__()

        def take(name: str) -> GroupedLinear:
            weights = getattr(module, name)
            biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(weights)
            delattr(module, name)
            return GroupedLinear(weights.mT if module.is_transposed else weights, biases, pack)

        self.up = take("gate_up_proj" if module.has_gate else "up_proj")
        self.down = take("down_proj")
        self._activate = module._apply_gate if module.has_gate else module.act_fn

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        chosen, order = top_k_index.flatten().long().sort()
        experts, counts = chosen.unique_consecutive(return_counts=True)
        groups = experts, counts.cumsum(0)
        rows = hidden_states[order // top_k_index.shape[1]]
        rows = self.down(self._activate(self.up(rows, *groups)), *groups)
        by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(*top_k_index.shape, -1)
        return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
