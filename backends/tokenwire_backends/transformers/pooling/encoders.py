"""The ways of computing a batch's hidden states. None of them pads an input."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

import torch

from tokenwire_backends.pooling import PoolingInput
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.batch import NO_ADAPTERS, ForwardBatch
from tokenwire_backends.transformers.cache import BLOCK_SIZE
from tokenwire_backends.transformers.model import PackedModel
from tokenwire_backends.transformers.ops import Operators
from tokenwire_backends.transformers.patch.attention import replace_encoder_attention

# An encoder returns [token, width], with the inputs end to end. It is valid until the next call.
Encoder: TypeAlias = Callable[[Sequence[PoolingInput]], torch.Tensor]


class SerialEncoder:
    """The model as it is, run on the inputs of each length in turn."""

    def __init__(self, model: Any, device: torch.device, *, has_types: bool) -> None:
        self._model, self._device, self._has_types = model, device, has_types

    def __call__(self, inputs: Sequence[PoolingInput]) -> torch.Tensor:
        by_length: defaultdict[int, list[int]] = defaultdict(list)
        for index, each in enumerate(inputs):
            by_length[len(each.token_ids)].append(index)
        states: dict[int, torch.Tensor] = {}
        for indices in by_length.values():
            alike = [inputs[index] for index in indices]
            output = self._model(**plain_batch(alike, self._device, self._has_types))
            states.update(zip(indices, output["last_hidden_state"], strict=True))
        return torch.cat([states[index] for index in range(len(inputs))])


class PackedEncoder(PackedModel):
    """A packed model whose output is its hidden states, and which keeps no KV between steps."""

    def __init__(self, model: Any, operators: Operators, *, has_types: bool) -> None:
        super().__init__(model, operators, NO_ADAPTERS, None)
        self._has_types, self._first_position = has_types, first_position(model)
        operators.shares_layers = True

    def patch(self, undo: ExitStack) -> None:
        model = self._model
        if not model.is_backend_compatible():
            raise NotImplementedError("its attention cannot be replaced")
        causal = {module.is_causal for module in model.modules() if hasattr(module, "is_causal")}
        if len(causal) != 1:
            raise NotImplementedError("its layers do not agree on whether they are causal")
        self._is_causal = causal.pop() and getattr(model.config, "is_causal", True)
        replace_encoder_attention(model, undo)

    def __call__(self, inputs: Sequence[PoolingInput]) -> torch.Tensor:
        return self.run(self._batch(inputs))

    def _batch(self, inputs: Sequence[PoolingInput]) -> ForwardBatch:
        segments, blocks = [], range(0)
        for each in inputs:
            length = len(each.token_ids)
            blocks = range(blocks.stop, blocks.stop - (-length // BLOCK_SIZE))
            visible = () if self._is_causal else (range(length),)
            segments.append(
                Segment(0, 0, each.token_ids, length, "", blocks, visible, (), self._first_position)
            )
        batch = ForwardBatch(segments)
        if self._has_types:
            batch.columns["token_type_ids"] = [kind for each in inputs for kind in _types(each)]
        return batch

    def _example(self) -> ForwardBatch:
        return self._batch([PoolingInput([0], 1)])

    def _call(self, inputs: dict[str, torch.Tensor], **_: Any) -> torch.Tensor:
        states: torch.Tensor = self._model(**inputs, packed_attend=self.operators.attention)[0][0]
        return states


def plain_batch(
    inputs: Sequence[PoolingInput], device: torch.device, has_types: bool
) -> dict[str, torch.Tensor]:
    """Return what a tokenizer would give a model for inputs of one length."""
    ids = torch.tensor([list(each.token_ids) for each in inputs], device=device)
    types = {"token_type_ids": ids.new_tensor(list(map(_types, inputs)))} if has_types else {}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **types}


def first_position(model: Any) -> int:
    """RoBERTa and its kin count positions from just after the padding token's id."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def _types(each: PoolingInput) -> list[int]:
    first = min(each.first_type_tokens, len(each.token_ids))
    return [0] * first + [1] * (len(each.token_ids) - first)
