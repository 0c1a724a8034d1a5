"""A mixture of experts on the CPU's kernels, which read each chosen expert once for a batch."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tokenwire_backends.transformers.cpu.compiler.isa import PANEL
from tokenwire_backends.transformers.cpu.graph import Build, Temporary, kernels, launch
from tokenwire_backends.transformers.cpu.kernels import experts
from tokenwire_backends.transformers.cpu.kernels.formats import GROUP
from tokenwire_backends.transformers.cpu.linear import Packer, padded, panel_bytes

# This returns one expert's part of a parameter.
ExpertWeights: TypeAlias = Callable[[int], Tensor]

# Rounding to 8 or 16 bits stays well below this, and a misread layout gives an error near 1.
_TOLERANCE = 0.1


class GroupedLinear:
    """One projection of every expert."""

    def __init__(
        self, count: int, read: ExpertWeights, bias: Tensor | None, packer: Packer
    ) -> None:
        """Each expert's weights are [out, in], and are read one expert at a time."""
        self.out_features, self.in_features = read(0).shape
        self._format = packer.format_for(map(read, range(count)))
        size = -(-self.out_features // PANEL) * panel_bytes(self._format, self.in_features)
        self._tiles = packer.arena.zeros(count * size)[: count * size].view(count, size)
        self._bias = padded(bias, self.out_features).expand(count, -1)
        for expert, tiles in enumerate(self._tiles):
            packer.pack(self._format, read(expert), tiles)

    def __call__(self, inputs: Tensor, choices: Tensor) -> Tensor:
        """`choices` is [token, pick], and `inputs` is [token, pick or 1, in]."""
        build = self.builder(picks := choices.shape[1], one_input=inputs.shape[1] == 1)
        return launch(build, [inputs, choices], [picks, self.out_features])

    def builder(self, picks: int, *, one_input: bool) -> Build:
        groups = -(-self.in_features // GROUP)
        return kernels(
            [experts.route, experts.prepare, experts.multiply],
            "inputs choices output",
            format=self._format,
            tiles=self._tiles,
            bias=self._bias,
            experts=len(self._tiles),
            picks=picks,
            input_stride=0 if one_input else self.in_features,
            in_features=self.in_features,
            out_features=self.out_features,
            groups=groups,
            prepared=Temporary(picks * groups * self._format.input_words),
            order=Temporary(picks, torch.int32),
            runs=Temporary(3 * picks + 1, torch.int64),
        )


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
            name: torch.stack([read(0), read(count - 1)]).float() for name, read in weights.items()
        }
        gated, transposed = (getattr(module, name, True) for name in ("has_gate", "is_transposed"))

        def grouped(name: str) -> GroupedLinear:
            read = (lambda expert: weights[name](expert).T) if transposed else weights[name]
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
