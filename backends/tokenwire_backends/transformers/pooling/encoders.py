"""The ways of computing a batch's hidden states. None of them pads an input."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

import numpy as np
import torch
from transformers import AttentionInterface

from tokenwire_backends.pooling import PoolingInput
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.cpu.attention import NativeKvPool
from tokenwire_backends.transformers.cpu.library import Library
from tokenwire_backends.transformers.cpu.program import BoundProgram, Program
from tokenwire_backends.transformers.cpu.trace import trace
from tokenwire_backends.transformers.kv_pool import BLOCK_SIZE, AttentionInputs, KvPool
from tokenwire_backends.transformers.packed_attention import attention_inputs

# An encoder returns [token, width], with the inputs end to end. It is valid until the next call.
Encoder: TypeAlias = Callable[[Sequence[PoolingInput]], torch.Tensor]

_IMPLEMENTATION = "tokenwire_packed_encoder"


class SerialEncoder:
    """It runs the model as it is, on the inputs of each length in turn."""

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


class PackedEncoder:
    """It runs all inputs as one row, and replaces only the model's attention."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        pool: KvPool,
        undo: ExitStack,
        *,
        has_types: bool,
        most_tokens: int,
        most_inputs: int,
    ) -> None:
        """Change `model` to run packed. Closing `undo` changes it back."""
        if not model.is_backend_compatible():
            raise NotImplementedError("its attention cannot be replaced")
        causal = {module.is_causal for module in model.modules() if hasattr(module, "is_causal")}
        if len(causal) != 1:
            raise NotImplementedError("its layers do not agree on whether they are causal")
        self._model, self._device, self._pool, self._has_types = model, device, pool, has_types
        self._is_causal = causal.pop() and getattr(model.config, "is_causal", True)
        self._first_position = first_position(model)
        pool.shares_layers = True
        pool.resize(most_tokens + most_inputs * BLOCK_SIZE)
        undo.callback(model.set_attn_implementation, model.config._attn_implementation)
        model.set_attn_implementation(_IMPLEMENTATION)

    def __call__(self, inputs: Sequence[PoolingInput]) -> torch.Tensor:
        self._pool.begin(self._segments(inputs))
        return self._call_model(self._pool.attend, **self._row(inputs))

    def _row(self, inputs: Sequence[PoolingInput]) -> dict[str, torch.Tensor]:
        row = _packed(inputs, self._device, self._has_types)
        row["position_ids"] += self._first_position
        return row

    def _segments(self, inputs: Sequence[PoolingInput]) -> list[Segment]:
        segments, blocks = [], range(0)
        for each in inputs:
            length = len(each.token_ids)
            blocks = range(blocks.stop, blocks.stop - (-length // BLOCK_SIZE))
            segment = Segment(0, 0, each.token_ids, length, block_table=blocks)
            segment.bidirectional = () if self._is_causal else (range(length),)
            segments.append(segment)
        return segments

    def _call_model(
        self, attend: Callable[[AttentionInputs], torch.Tensor], **inputs: Any
    ) -> torch.Tensor:
        states: torch.Tensor = self._model(**inputs, packed_attend=attend)[0][0]
        return states


class CompiledEncoder(PackedEncoder):
    """It runs a batch as one compiled program."""

    _pool: NativeKvPool

    def __init__(
        self, model: Any, library: Library, pool: NativeKvPool, undo: ExitStack, **sizes: Any
    ) -> None:
        super().__init__(model, torch.device("cpu"), pool, undo, **sizes)
        self._embed = model.get_input_embeddings()
        example = self._with_embeddings(self._row([PoolingInput([0], 1)]))
        program = Program(trace(model, self._call_model, example), library)
        self._program = BoundProgram(program, pool, sizes["most_tokens"])

    def __call__(self, inputs: Sequence[PoolingInput]) -> torch.Tensor:
        program, row = self._program, self._row(inputs)
        tokens = row["input_ids"].numel()
        for name, values in self._with_embeddings(row).items():
            program.inputs[name][:tokens] = values.view(tokens, -1)
        program.run(self._pool.describe_batch(self._segments(inputs), range(tokens)))
        return program.output[:tokens]

    def _with_embeddings(self, row: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        row["inputs_embeds"] = self._embed(row.pop("input_ids")).detach()
        return row


def plain_batch(
    inputs: Sequence[PoolingInput], device: torch.device, has_types: bool
) -> dict[str, torch.Tensor]:
    """Return what a tokenizer would give a model for inputs of one length."""
    row = _packed(inputs, device, has_types)
    row["attention_mask"] = torch.ones_like(row.pop("position_ids"))
    return {name: values.view(len(inputs), -1) for name, values in row.items()}


def first_position(model: Any) -> int:
    """RoBERTa and its kin count positions from just after the padding token's id."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def _packed(
    inputs: Sequence[PoolingInput], device: torch.device, has_types: bool
) -> dict[str, torch.Tensor]:
    lengths = [len(each.token_ids) for each in inputs]
    positions = np.concatenate([np.arange(length) for length in lengths])
    row = {"input_ids": np.concatenate([each.token_ids for each in inputs])}
    row["position_ids"] = positions
    if has_types:
        boundaries = np.repeat([each.first_type_tokens for each in inputs], lengths)
        row["token_type_ids"] = positions >= boundaries
    return {name: torch.from_numpy(ids).to(device, torch.long)[None] for name, ids in row.items()}


def _encoder_attention(
    _: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packed_attend: Callable[[AttentionInputs], torch.Tensor],
    sliding_window: int | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    """The window is the one that FlashAttention would get, which reaches as far on each side."""
    arguments.pop("is_causal", None)
    inputs = attention_inputs(query, key, value, attention_mask, sliding_window, **arguments)
    return packed_attend(inputs)[None], None


AttentionInterface.register(_IMPLEMENTATION, _encoder_attention)
