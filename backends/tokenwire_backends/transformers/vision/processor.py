"""A model's own processor, which resizes an image and lays out its tokens."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL import Image

from tokenwire_backends.images import ImageFile, span_within
from tokenwire_backends.loading.checkpoint import Checkpoint, read_tokenizer
from tokenwire_backends.loading.dry_run import DryRun

Inputs = dict[str, Any]  # These are arguments of the model's `forward`.

# These have one entry for each token.
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class ImageProcessor:
    """It is safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, pieces: Sequence[bytes]) -> None:
        self._processor, self._pieces = _load_processor(checkpoint), pieces
        is_llama_4 = hasattr(self._processor, "img_patch_token")  # Its `image_token` is one patch.
        self.marker = str(
            getattr(self._processor, "fake_image_token" if is_llama_4 else "image_token")
        )
        self.layout = DryRun(lambda image: self._run(image)["input_ids"][0].tolist())

    def prepare(self, file: ImageFile) -> Inputs:
        """Return the model's inputs for the image's span alone."""
        inputs = self._run(file.decode())
        span = span_within(inputs["input_ids"][0].tolist(), self._pieces)
        return {k: value[:, span] if k in TOKEN_INPUTS else value for k, value in inputs.items()}

    def _run(self, image: Image.Image) -> Inputs:
        options = {"return_tensors": "pt", "add_special_tokens": False}
        return dict(self._processor(text=[self.marker], images=[[image]], **options))


def on_device(inputs: Inputs, model: Any, device: torch.device) -> Inputs:
    def placed(value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        return value.to(device, model.dtype if value.is_floating_point() else None)

    return {name: placed(value) for name, value in inputs.items()}


def _load_processor(checkpoint: Checkpoint) -> Any:
    """Load it without its parts for video and audio, which need packages that images do not."""
    folder, name = checkpoint.source.path, checkpoint.image_processing.get("processor_class")
    mapping: Any = transformers.PROCESSOR_MAPPING
    kind = getattr(transformers, name or "", None) or mapping[type(checkpoint.config)]

    class ForImages(kind):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, *_: object) -> None:
            pass

        def __repr__(self) -> str:  # The library's own, which it logs, reads every part.
            return name or "processor"

    settings, _ = kind.get_processor_dict(folder)
    parts = dict.fromkeys(kind.get_attributes()) | {
        "image_processor": transformers.AutoImageProcessor.from_pretrained(folder),
        # It gets a tokenizer of its own, since some processors add tokens to theirs.
        "tokenizer": read_tokenizer(folder),
    }
    return ForImages.from_dict(settings | parts)
