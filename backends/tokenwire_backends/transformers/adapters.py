"""Give each token of a forward pass its own request's adapter, through hooks on the layers.

PEFT switches adapters for a whole row, and here one row packs the tokens of many requests.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.adapter_files import Adapter, read_adapter
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.linear import PrepackedLinear
from tokenwire_backends.transformers.model_class import tower_prefixes


class Adapters:
    def __init__(self, model: Any, paths: Mapping[str, str], device: torch.device) -> None:
        self._model = model
        self._device = device
        self._adapters = {
            name: self._fitted(name, read_adapter(name, path)) for name, path in paths.items()
        }
        self._lora_rows: dict[str, torch.Tensor] = {}
        self._soft_spans: list[tuple[int, torch.Tensor]] = []
        self._lora_hooks = ExitStack()
        if any(self.soft_tokens.values()):
            model.get_input_embeddings().register_forward_hook(self._insert_soft_prompts)

    @property
    def soft_tokens(self) -> dict[str, int]:
        prompts = {name: adapter.soft_prompt for name, adapter in self._adapters.items()}
        return {name: 0 if prompt is None else len(prompt) for name, prompt in prompts.items()}

    @property
    def loras(self) -> list[str]:
        return [name for name, adapter in self._adapters.items() if adapter.lora]

    @property
    def lora_selected(self) -> bool:
        """Return whether a token of the next forward pass has a LoRA."""
        return bool(self._lora_rows)

    @property
    def any_selected(self) -> bool:
        """Return whether an adapter changes any token of the next forward pass."""
        return self.lora_selected or any(len(span) for _, span in self._soft_spans)

    def select(self, segments: Sequence[Segment]) -> None:
        """Assign each segment's adapter to its tokens in the next forward pass."""
        rows: dict[str, list[int]] = {}
        self._soft_spans = []
        offset = 0
        for segment in segments:
            count = len(segment.token_ids)
            if adapter := self._adapters.get(segment.adapter):
                if adapter.soft_prompt is None:
                    rows.setdefault(segment.adapter, []).extend(range(offset, offset + count))
                else:
                    span = adapter.soft_prompt[segment.start : segment.start + count]
                    self._soft_spans.append((offset, span))
            offset += count
        if not rows:
            self._lora_hooks.close()
        elif not self._lora_rows:
            self._hook_loras()
        self._lora_rows = {name: torch.tensor(rows[name], device=self._device) for name in rows}

    @contextmanager
    def narrowed_to(self, segment: Segment) -> Iterator[None]:
        """Select for layers that get a batch of segments like this one, and not the packed row."""
        packed, self._lora_rows = self._lora_rows, {}
        if segment.adapter in packed:
            rows = torch.arange(len(segment.token_ids), device=self._device)
            self._lora_rows[segment.adapter] = rows
        try:
            yield
        finally:
            self._lora_rows = packed

    def _hook_loras(self) -> None:
        """Hook the LoRA layers. The hooks stay only while a LoRA is in use."""
        for name in {layer for adapter in self._adapters.values() for layer in adapter.lora}:
            layer, hook = self._model.get_submodule(name), partial(self._add_lora, name)
            self._lora_hooks.enter_context(layer.register_forward_hook(hook))

    def _add_lora(
        self, layer: str, _: Any, inputs: tuple[torch.Tensor], output: torch.Tensor
    ) -> None:
        for name, rows in self._lora_rows.items():
            if weights := self._adapters[name].lora.get(layer):
                down, up = weights
                output.index_add_(-2, rows, inputs[0].index_select(-2, rows) @ down.T @ up.T)

    def _insert_soft_prompts(self, _: Any, __: Any, output: torch.Tensor) -> None:
        for offset, span in self._soft_spans:
            output[0, offset : offset + len(span)] = span

    def _fitted(self, name: str, adapter: Adapter) -> Adapter:
        """Check that the adapter fits this model, and return it on the model's device."""
        model = self._model

        def placed(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._device, model.dtype)

        def mismatch(what: str) -> LoadError:
            return LoadError(f"the adapter {name} {what}; give one that was trained on this model")

        if (prompt := adapter.soft_prompt) is not None:
            width = model.get_input_embeddings().weight.shape[1]
            if prompt.dim() != 2 or prompt.shape[1] != width:
                raise mismatch(f"has shape {list(prompt.shape)}, not [tokens, {width}]")
            return Adapter(soft_prompt=placed(prompt))
        layers = dict(model.named_modules())
        names = {module: name for name, module in layers.items()}
        inside = names.get(model.get_decoder(), "")
        # An adapter may have been trained on the text model alone, where its layers lie less deep.
        lora = {
            layer if layer in layers else f"{inside}.{layer.removeprefix('model.')}": weights
            for layer, weights in adapter.lora.items()
        }
        vision = tower_prefixes(model, "vision_config")
        for given, (layer, (down, up)) in zip(adapter.lora, lora.items(), strict=True):
            # GPT-2 stores its weights transposed.
            if sorted(_weight_shape(layers.get(layer))) != sorted((down.shape[1], up.shape[0])):
                raise mismatch(f"does not fit the layer {given}")
            # These layers see only some of a batch's tokens, or none.
            is_output = layers[layer] is model.get_output_embeddings()
            if is_output or ".experts." in layer or layer.startswith(vision):
                raise LoadError(f"the adapter {name} changes {layer}; merge it into the model")
        return Adapter(lora={k: (placed(down), placed(up)) for k, (down, up) in lora.items()})


def _weight_shape(layer: torch.nn.Module | None) -> Sequence[int]:
    if isinstance(layer, PrepackedLinear):
        return layer.out_features, layer.in_features
    return getattr(getattr(layer, "weight", None), "shape", ())
