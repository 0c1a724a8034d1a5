"""Check at startup that an image gives the logits of the model's own forward pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from tokenwire_backends.images import ImageFile
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sequence import PlacedImage
from tokenwire_backends.transformers.cache import BLOCK_SIZE
from tokenwire_backends.transformers.loading.model_class import drop_towers
from tokenwire_backends.transformers.model import TorchModel
from tokenwire_backends.transformers.verify import TRIAL_SIZES, Trial
from tokenwire_backends.transformers.vision.encoder import TorchImageEncoder
from tokenwire_backends.transformers.vision.features import Features
from tokenwire_backends.transformers.vision.processor import (
    TOKEN_INPUTS,
    ImageProcessor,
    Inputs,
    on_device,
)

# Most processors cut a thin image into the fewest tiles.
_SIZE = (256, 64)


class ImageTrial:
    """The check of images. Like `Trial`, it must be made while the model has its own attention."""

    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        pieces: Sequence[bytes],
        device: torch.device,
        trial: Trial,
        text_ids: list[int],
    ) -> None:
        self._model, self._trial, self._text_ids = model, trial, text_ids
        self._encoder: TorchImageEncoder | None = None
        self.example: Features | None = None
        with trial.attempt("images", "images"):
            encoder = TorchImageEncoder(model, ImageProcessor(checkpoint, pieces), device)
            self._run_plainly(encoder, device)
            self._encoder, self.example = encoder, self._image.features

    def passed(self, served: TorchModel) -> TorchImageEncoder | None:
        """Return the encoder if `served` passes with it. Otherwise free its weights."""
        if self._encoder:
            with self._trial.attempt("images", "images"):
                self._check(served)
                return self._encoder
        self._encoder = None
        drop_towers(self._model, "vision_config")
        return None

    @torch.inference_mode()
    def _run_plainly(self, encoder: TorchImageEncoder, device: torch.device) -> None:
        picture = Image.radial_gradient("L").resize(_SIZE).convert("RGB")
        span = encoder.prepare(ImageFile(b"", _SIZE, lambda: picture))
        inputs = on_device(_followed_by(span, self._text_ids), self._model, device)
        calls: list[dict[str, Any]] = []
        with encoder.watching_decoder(lambda _, __, arguments: calls.append(arguments)):
            output = self._model(**inputs, logits_to_keep=len(self._text_ids), use_cache=False)
        self._expected = output.logits[0, -len(self._text_ids) :].float().cpu().numpy()
        masks = calls[0].get("attention_mask")
        masks = masks if isinstance(masks, dict) else {"full_attention": masks}
        looking_ahead = {kind for kind, mask in masks.items() if _looks_ahead(mask)}
        encoder.bidirectional = bool(looking_ahead)
        self._only_windows_look_ahead = looking_ahead == {"sliding_attention"}
        self._span_ids = span["input_ids"][0].tolist()
        self._image = encoder.encoded(calls[0], self._span_ids)

    def _check(self, served: TorchModel) -> None:
        served.operators.causal_without_window = self._only_windows_look_ahead
        tokens = len(self._span_ids) + len(self._text_ids)
        served.resize(
            replace(TRIAL_SIZES, context_length=tokens, cache_tokens=tokens, batch_tokens=tokens)
        )
        table, rows = range(-(-tokens // BLOCK_SIZE)), len(self._text_ids)
        images = [PlacedImage(range(len(self._span_ids)), 0, self._image)]
        try:
            # The text has a step of its own, as an answer has.
            for start, ids, wanted in (
                (0, self._span_ids, 0),
                (tokens - rows, self._text_ids, rows),
            ):
                (segment := Segment(0, start, ids, wanted, block_table=table)).place(images)
                logits = served.forward([segment])
            self._trial.compare(logits, self._expected)
        finally:
            served.free(0)
            served.resize(TRIAL_SIZES)


def _followed_by(span: Inputs, ids: list[int]) -> Inputs:
    added = {"input_ids": ids, "attention_mask": [1] * len(ids)}
    return span | {
        name: torch.cat([span[name], span[name].new_tensor([added.get(name, [0] * len(ids))])], 1)
        for name in span.keys() & TOKEN_INPUTS
    }


def _looks_ahead(mask: torch.Tensor | None) -> bool:
    if mask is None or mask.dim() != 4:
        return False
    visible = mask if mask.dtype == torch.bool else mask == 0
    return bool(visible.triu(1).any())
