"""Encode an image by running the model's own forward pass as far as its decoder.

Families differ in how they crop, merge and place an image's patches. All of that happens before
the decoder is called, so taking that call's arguments serves every family alike.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only
from transformers.modeling_layers import GradientCheckpointingLayer

from tokenwire_backends.runtime.sequence import EncodedImage
from tokenwire_backends.transformers.device import fatal_device_errors
from tokenwire_backends.transformers.loading.model_class import towers
from tokenwire_backends.transformers.vision.features import Features
from tokenwire_backends.transformers.vision.processor import ImageProcessor, Inputs, on_device


class _ReachedDecoder(Exception):
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


class TorchImageEncoder:
    def __init__(self, model: Any, processor: ImageProcessor, device: torch.device) -> None:
        self._model, self._device = model, device
        self.marker, self.layout = processor.marker, processor.layout
        self.prepare = processor.prepare
        self.bidirectional = False  # If true, an image's tokens attend to each other.
        self._pause: Callable[[], None] | None = None  # It is set while the encoder itself runs.
        for tower in towers(model, "vision_config").values():
            for module in tower.modules():
                if isinstance(module, GradientCheckpointingLayer) and device.type == "cpu":
                    module.forward = partial(_tile_by_tile, module.forward)
                elif not any(module.children()):
                    module.register_forward_hook(self._between_operations)

    @torch.inference_mode()
    def encode(self, prepared: Inputs, pause: Callable[[], None]) -> EncodedImage:
        def stop(_: Any, __: Any, arguments: dict[str, Any]) -> None:
            if self._pause:
                raise _ReachedDecoder(arguments)

        self._pause = pause
        try:
            with fatal_device_errors(), self.watching_decoder(stop):
                self._model(**on_device(prepared, self._model, self._device), use_cache=False)
        except _ReachedDecoder as reached:
            return self.encoded(reached.arguments, prepared["input_ids"][0].tolist())
        finally:
            self._pause = None
        raise NotImplementedError("it never calls its decoder")

    @contextmanager
    def watching_decoder(self, hook: Callable[..., None]) -> Iterator[None]:
        base = self._model.base_model
        try:
            with self._model.get_decoder().register_forward_pre_hook(hook, with_kwargs=True):
                yield
        finally:
            if hasattr(base, "rope_deltas"):  # Qwen-VL would apply these to the next text.
                base.rope_deltas = None

    def encoded(self, arguments: dict[str, Any], ids: list[int]) -> EncodedImage:
        """Read the decoder's arguments for the span that has these ids."""
        features, blocks = Features.of(arguments, len(ids)), []
        if self.bidirectional:
            for token, run in groupby(range(len(ids)), ids.__getitem__):
                if token == self._model.config.image_token_id:
                    first, *rest = run
                    blocks.append(range(first, first + 1 + len(rest)))
        return EncodedImage(features, features.nbytes, features.position_shift, blocks)

    def _between_operations(self, *_: Any) -> None:
        if pause := self._pause:
            self._pause = None
            pause()
            self._pause = pause


def _tile_by_tile(forward: Callable[..., Any], *positional: Any, **named: Any) -> Any:
    """Run a layer on one tile at a time, so that no operation keeps the streams waiting long."""
    hidden = positional[0] if positional else None
    if hidden is None or hidden.dim() != 3 or (tiles := len(hidden)) == 1:
        return forward(*positional, **named)

    def of_tile(index: int, value: torch.Tensor) -> torch.Tensor:
        return value[index : index + 1] if value.dim() > 1 and len(value) == tiles else value

    outputs = []
    for index in range(tiles):
        own = tree_map_only(torch.Tensor, partial(of_tile, index), (positional, named))
        outputs.append(forward(*own[0], **own[1]))
    return tree_map(lambda *each: None if each[0] is None else torch.cat(each), *outputs)
