"""A checkpoint's own layer for multi-token prediction, as Qwen 3.5 has it.

From the model's last hidden state at one token and the embedding of the next, it predicts the token
after that. It is one layer of the model's own kind, and shares the model's vocabulary matrices.
"""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.transformers.batch import NO_ADAPTERS, ForwardBatch
from tokenwire_backends.transformers.model import PackedModel
from tokenwire_backends.transformers.ops import Operators
from tokenwire_backends.transformers.patch.attention import replace_attention
from tokenwire_backends.transformers.verify import TRIAL_SIZES


def layer_config(config: Any) -> Any:
    """Return the configuration of a model that is only the layer, and has no real vocabulary."""
    own = copy.deepcopy(config.get_text_config())
    own.num_hidden_layers, own.layer_types = 1, ["full_attention"]
    own.vocab_size, own.pad_token_id, own.tie_word_embeddings = 1, None, False
    own._attn_implementation = "eager"  # The model's own may be packed by now.
    vars(own).pop("quantization_config", None)
    return own


def add_join(layer: Any) -> Any:
    """Add the modules that join the two inputs, under llama.cpp's names, and return their owner."""
    config, join = layer.config, torch.nn.Module()
    width, norm = config.hidden_size, type(layer.model.norm)
    join.enorm, join.hnorm = (norm(width, eps=config.rms_norm_eps) for _ in range(2))
    join.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
    layer.model.layers[0].nextn = join
    return join


class HiddenStateModel(PackedModel):
    """A packed model that also gives the input of its output layer."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.hidden_size = self._model.config.get_text_config().hidden_size

    def forward(self, segments: Sequence[Segment]) -> Logits:
        return self.keep_hidden(super().forward(segments))

    def _call(self, inputs: dict[str, Tensor], **others: Any) -> Tensor:
        hidden, head = list[Tensor](), self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, given: hidden.append(given[0][0])):
            logits = super()._call(inputs, **others)
        return torch.cat([logits, hidden[0].to(logits.dtype)], -1)


class PredictionLayer(HiddenStateModel):
    def __init__(self, layer: Any, model: Any, operators: Operators, *, compiles: bool) -> None:
        layer.lm_head, self._embed = model.get_output_embeddings(), model.get_input_embeddings()
        super().__init__(layer, operators, NO_ADAPTERS, None)
        replace_attention(layer, ExitStack())
        if compiles:
            self.compile()
        self.resize(TRIAL_SIZES)
        if not np.isfinite(self.forward(self._example().segments)).all():
            raise ValueError("its logits are not finite")

    def _example(self) -> ForwardBatch:
        hidden = np.ones((1, self.hidden_size), np.float32)
        return ForwardBatch([Segment(0, 0, [0], 1, block_table=[0], hidden=hidden)])

    def _call(self, inputs: dict[str, Tensor], **others: Any) -> Tensor:
        join, embedded = self._model.model.layers[0].nextn, self._embed(inputs["input_ids"])
        hidden = inputs["hidden"].to(embedded.dtype)
        joined = join.eh_proj(torch.cat([join.enorm(embedded), join.hnorm(hidden)], -1))
        own = {"inputs_embeds": joined, "position_ids": inputs["position_ids"]}
        return super()._call(own, **others)
