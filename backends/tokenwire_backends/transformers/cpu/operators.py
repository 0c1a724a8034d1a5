"""The operators on the CPU's kernels."""

from array import array
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tokenwire_backends.transformers.attention import AttentionInputs
from tokenwire_backends.transformers.batch import Lora
from tokenwire_backends.transformers.cache import Pool
from tokenwire_backends.transformers.cpu.batches import MAX_SPLIT_ROWS, describe
from tokenwire_backends.transformers.cpu.compiler.arguments import Arguments
from tokenwire_backends.transformers.cpu.compiler.isa import IS_MODERN, PANEL
from tokenwire_backends.transformers.cpu.graph import Temporary
from tokenwire_backends.transformers.cpu.kernels import attention, lora, mixers
from tokenwire_backends.transformers.cpu.kernels.kv_formats import (
    MAX_KEY_SIZE,
    MAX_SHARING,
    FloatKv,
    Int8Kv,
)
from tokenwire_backends.transformers.cpu.launching import kernels, launch
from tokenwire_backends.transformers.cpu.memory import huge_zeros
from tokenwire_backends.transformers.ops import Operators


class CpuOperators(Operators):
    def __init__(self, kv_dtype: torch.dtype, device: torch.device) -> None:
        if kv_dtype not in (torch.float32, torch.int8):
            kv_dtype = torch.float16 if IS_MODERN else torch.float32
        super().__init__(kv_dtype, device)
        name = str(kv_dtype).removeprefix("torch.")
        self._format = Int8Kv() if name == "int8" else FloatKv(name)
        self.blocks, self.states = Pool(huge_zeros), Pool(huge_zeros)

    def add_lora(self, weights: Lora, inputs: Tensor, output: Tensor) -> Tensor:
        max_rank = max(stop - start for start, stop in pairwise(weights.starts))
        build = kernels(
            [lora.shrink, lora.expand],
            "inputs base output",
            shrunk=Temporary(max_rank),
            down=weights.down.float(),
            up=weights.up.float(),
            starts=array("i", weights.starts),
            max_rank=max_rank,
            in_features=inputs.shape[1],
            out_features=output.shape[1],
        )
        total = output.float()
        return launch(build, [inputs, total], total, self._describe).to(output.dtype)

    def _attend(self, owner: int, stores: bool, inputs: AttentionInputs) -> Tensor:
        queries, keys, values, *_ = inputs
        (heads, key_size), (kv_heads, value_size) = queries.shape[1:], values.shape[1:]
        if key_size > MAX_KEY_SIZE or heads > MAX_SHARING * kv_heads:
            raise NotImplementedError("its attention heads are too large for the kernels")
        key_elements, value_elements = self._format.elements(key_size, value_size)
        shape = kv_heads, key_elements + value_elements
        kv: dict[str, Any] = {"kv_heads": kv_heads, "key_size": key_size, "value_size": value_size}
        kv |= {"key_elements": key_elements, "value_elements": value_elements}
        kv["pool"] = partial(self._pool(inputs).tensor, (owner, "kv"), shape, self._format.dtype)
        kv |= {"format": self._format, "window": inputs.window or 0}
        if stores:
            store = kernels([attention.store_kv], "keys values", **kv)
            launch(store, [keys, values], [0], self._describe, writes_cache=True)
        partial_size = attention.VALUES + value_size + -value_size % PANEL
        attend = kernels(
            [attention.attend, attention.merge],
            "queries output",
            partials=Temporary(heads * partial_size, min_rows=MAX_SPLIT_ROWS),
            partial_size=partial_size,
            sinks=torch.full([heads], -torch.inf) if inputs.sinks is None else inputs.sinks.float(),
            sharing=heads // kv_heads,
            chunk=inputs.chunk or 0,
            scale=inputs.scale,
            soft_cap=inputs.soft_cap or 0,
            **kv,
        )
        return launch(attend, [queries], [heads, value_size], self._describe).to(queries.dtype)

    def convolution(self, inputs: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        taps, channels = weights.shape
        build = kernels(
            [mixers.convolve],
            "inputs output",
            states=partial(self.states.tensor, self._next_layer(), (taps - 1, channels)),
            weights=weights.contiguous(),
            bias=bias,
            channels=channels,
            taps=taps,
        )
        return launch(build, [inputs], [channels], self._describe, writes_cache=True)

    def recurrence(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        logs: Tensor,
        rates: Tensor | None = None,
    ) -> Tensor:
        (key_heads, key_size), (heads, value_size) = keys.shape[1:], values.shape[1:]
        state = heads, -(-value_size // mixers.COLUMNS), key_size, mixers.COLUMNS
        build = kernels(
            [mixers.recur],
            "queries keys values decays rates output",
            states=partial(self.states.tensor, self._next_layer(), state),
            heads=heads,
            key_heads=key_heads,
            key_size=key_size,
            value_size=value_size,
            decay_keys=logs.shape[2],
            decays_by_value=logs.shape[3] > 1,
            has_rates=rates is not None,
        )
        inputs = [queries, keys, values, logs.exp(), values if rates is None else rates]
        return launch(build, inputs, [heads, value_size], self._describe, writes_cache=True)

    def _describe(self) -> Arguments:
        return describe(self.batch, self.causal_without_window)
