"""A mixture of experts on the CPU's kernels, which read each chosen expert once for a batch."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tokenwire_backends.transformers.cpu.embedding import dequantized
from tokenwire_backends.transformers.cpu.graph import Build, Temporary
from tokenwire_backends.transformers.cpu.kernels import experts
from tokenwire_backends.transformers.cpu.launching import kernels, launch
from tokenwire_backends.transformers.cpu.linear import Weight, as_stored, format_for, padded
from tokenwire_backends.transformers.cpu.matrices import Packer, prepared_words

# This returns one expert's part of a parameter. A `Stored` is [out, in] in every model.
ExpertWeights: TypeAlias = Callable[[int], Weight]

# Rounding to 8 or 16 bits stays well below this, and a misread layout gives an error near 1.
_TOLERANCE = 0.1


class GroupedLinear:
    """One projection of every expert."""

    def __init__(
        self, count: int, read: ExpertWeights, bias: Tensor | None, packer: Packer
    ) -> None:
        """Each expert's weights are [out, in], and are read one expert at a time."""
        first = as_stored(read(0), packer)
        self.out_features, self.in_features = first.out_features, first.in_features
        self._format = format_for(map(read, range(count)), packer.quantize)
        self._tiles = packer.store_each(self._format, count, lambda n: as_stored(read(n), packer))
        self._bias = padded(bias, self.out_features)

    def __call__(self, inputs: Tensor, choices: Tensor) -> Tensor:
        """`choices` is [token, pick], and `inputs` is [token, pick or 1, in]."""
        build = self.builder(picks := choices.shape[1], one_input=inputs.shape[1] == 1)
        return launch(build, [inputs, choices], [picks, self.out_features])

    def builder(self, picks: int, *, one_input: bool) -> Build:
        return kernels(
            [experts.route, experts.prepare, experts.multiply],
            "inputs choices output",
            format=self._format,
            tiles=self._tiles,
            bias=partial(np.broadcast_to, self._bias, (len(self._tiles), self._bias.shape[-1])),
            experts=len(self._tiles),
            picks=picks,
            input_stride=0 if one_input else self.in_features,
            in_features=self.in_features,
            out_features=self.out_features,
            prepared=Temporary(picks * prepared_words(self._format, self.in_features)),
            order=Temporary(picks, "int32"),
            runs=Temporary(3 * picks + 1, "int64"),
        )


def head_product(weights: Tensor, packer: Packer) -> Callable[[Tensor], Tensor]:
    """Return a function that multiplies [token, head, in] by these weights, [head, out, in].

    Each head is an expert that every token picks.
    """
    heads = torch.arange(len(weights))
    product = GroupedLinear(len(weights), weights.__getitem__, None, packer)
    return lambda inputs: product(inputs, heads.expand(len(inputs), -1)).to(inputs.dtype)


def holds_experts(module: Any) -> bool:
    """Return whether the module has the library's interface for experts, or Llama 4's."""
    return hasattr(module, "has_gate") or type(module).__name__ == "Llama4TextExperts"


class PackedExperts(torch.nn.Module):
    """What takes the place of a module that `holds_experts`."""

    def __init__(self, module: Any, weights: Mapping[str, ExpertWeights], packer: Packer) -> None:
        """`weights` reads each of the module's parameters. Raise if the two modules disagree."""
        super().__init__()
        if getattr(module, "has_post_expert_norm", False):
            raise NotImplementedError("each has a norm of its own")
        count, self._is_llama_4 = len(module.down_proj), not hasattr(module, "has_gate")
        # This copy gives the activation, and is the reference for the first and the last expert.
        own = copy.copy(module)
        own.num_experts = 2
        own._parameters = {
            name: stacked(module, read, (0, count - 1)).float() for name, read in weights.items()
        }
        gated = getattr(module, "has_gate", True)

        def grouped(name: str) -> GroupedLinear:
            def read(expert: int) -> Weight:
                weight = weights[name](expert)
                return _transposed(module, weight) if isinstance(weight, Tensor) else weight

            return GroupedLinear(count, read, getattr(module, f"{name}_bias", None), packer)

        self.up, self.down = grouped("gate_up_proj" if gated else "up_proj"), grouped("down_proj")
        if self._is_llama_4:
            self._activate = partial(_gate, own.act_fn)
        else:
            self._activate = own._apply_gate if gated else own.act_fn

        rows = torch.randn(2, self.up.in_features, generator=torch.Generator().manual_seed(0))
        choices, shares = torch.tensor([[0], [1]]), torch.ones(2, 1)
        expected = own(rows) if self._is_llama_4 else own(rows, choices, shares)
        error = (self(rows, choices * (count - 1), shares) - expected).norm()
        if not error <= _TOLERANCE * expected.norm():
            raise ValueError("they differ from the model's own")
        own._parameters = {}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        rows, shares = hidden_states[:, None], top_k_weights[..., None]
        # Llama 4 weighs an expert's input, and the others its output.
        inner = self.up(rows * shares if self._is_llama_4 else rows, top_k_index)
        outputs = self.down(self._activate(inner), top_k_index)
        return (outputs if self._is_llama_4 else outputs * shares).sum(1).to(hidden_states.dtype)


def stacked(module: Any, read: ExpertWeights, experts: Iterable[int]) -> Tensor:
    """Return some experts' parts of a parameter, as the module's own code takes them."""
    return torch.stack(
        [
            each if isinstance(each, Tensor) else _transposed(module, dequantized(each))
            for each in map(read, experts)
        ]
    )


def _transposed(module: Any, weight: Tensor) -> Tensor:
    """Turn [out, in] into the module's own order, or back."""
    return weight.T if getattr(module, "is_transposed", True) else weight


def run_llama_4_block(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Take the place of a `forward` that gives every token to every expert, mostly as zeros."""
    rows = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(rows)
    choices = logits.topk(block.top_k).indices
    routed = block.experts(rows, choices, scores.gather(1, choices))
    return block.shared_expert(rows) + routed, logits


def _gate(activation: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, dim=-1)
    return activation(gate) * up
