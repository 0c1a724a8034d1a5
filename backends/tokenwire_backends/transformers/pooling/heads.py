"""What turns the hidden states of one input into its vector or its logit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from safetensors.torch import load_file
from transformers.modeling_outputs import BaseModelOutputWithPooling

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.pooling_modules import DenseLayer, Modules
from tokenwire_backends.pooling import PoolingInput

# A head takes the states of each input, and returns a row for each.
Head: TypeAlias = Callable[[Sequence[torch.Tensor], Sequence[PoolingInput]], torch.Tensor]


def _weighted_mean(states: torch.Tensor, skipped: int) -> torch.Tensor:
    weights = torch.arange(skipped + 1, skipped + len(states) + 1).to(states)
    return weights @ states / weights.sum()


_MODES: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}


class PoolingHead:
    """The pooling and the dense layers of sentence-transformers, in float32."""

    def __init__(self, modules: Modules, device: torch.device) -> None:
        self._modes = [_MODES[mode] for mode in modules.modes]
        self._dense = torch.nn.Sequential(*map(_dense_layer, modules.dense)).to(device)

    def __call__(
        self, states: Sequence[torch.Tensor], inputs: Sequence[PoolingInput]
    ) -> torch.Tensor:
        pooled = [
            mode(rows[each.unpooled_tokens :].float(), each.unpooled_tokens)
            for rows, each in zip(states, inputs, strict=True)
            for mode in self._modes
        ]
        outputs: torch.Tensor = self._dense(torch.stack(pooled).view(len(inputs), -1))
        return outputs


class ClassifierHead:
    """A model's own classification head, whichever tokens it reads.

    The model's `forward` runs on one input at a time, with a stand-in for its base model.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._computed = model, _Computed(getattr(model.base_model, "pooler", None))
        model.set_submodule(model.base_model_prefix, self._computed)

    def __call__(
        self, states: Sequence[torch.Tensor], inputs: Sequence[PoolingInput]
    ) -> torch.Tensor:
        logits = []
        for rows, each in zip(states, inputs, strict=True):
            self._computed.states = rows[None]
            ids = torch.tensor([each.token_ids], device=rows.device)
            logits.append(self._model(input_ids=ids).logits)
        return torch.cat(logits)


class LogitHead(ClassifierHead):
    """A language model's own output layer, on the last token of each input."""

    def __init__(self, model: Any, score_tokens: tuple[int, ...]) -> None:
        super().__init__(model)
        self._score_tokens = score_tokens

    def __call__(
        self, states: Sequence[torch.Tensor], inputs: Sequence[PoolingInput]
    ) -> torch.Tensor:
        # The layer reads each token by itself, so the last tokens of all inputs go as one row.
        self._computed.states = last = torch.stack([rows[-1] for rows in states])[None]
        ids = torch.tensor([[each.token_ids[-1] for each in inputs]], device=last.device)
        return logit_score(self._model(input_ids=ids).logits[0], self._score_tokens)


def logit_score(logits: torch.Tensor, score_tokens: tuple[int, ...]) -> torch.Tensor:
    """Return [row, 1]: the first token's logit, less the second's if there is one."""
    chosen = logits[:, list(score_tokens)].float()
    return chosen[:, :1] - chosen[:, 1:].sum(1, keepdim=True)


@dataclass
class _Output(BaseModelOutputWithPooling):
    def __getattr__(self, name: str) -> None:
        """A head passes on whatever else its own base model returns, such as a cache."""


class _Computed(torch.nn.Module):
    states: torch.Tensor

    def __init__(self, pooler: torch.nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *_: Any, **__: Any) -> Any:
        states: Any = self.states
        return _Output(states, self.pooler(states) if self.pooler else None)


def _dense_layer(layer: DenseLayer) -> torch.nn.Module:
    if not hasattr(torch.nn, layer.activation):
        what = f"the dense layer {layer.weights.parent.name} has the activation {layer.activation}"
        raise LoadError(f"{what}; serve a model with one of torch.nn")
    if layer.weights.suffix == ".safetensors":
        weights = load_file(layer.weights)
    else:
        weights = torch.load(layer.weights, "cpu", weights_only=True)
    linear = torch.nn.Linear(layer.in_features, layer.out_features, layer.bias)
    linear.load_state_dict({key.removeprefix("linear."): value for key, value in weights.items()})
    return torch.nn.Sequential(linear, getattr(torch.nn, layer.activation)())
