"""Images on vLLM. Its processor sees each image alone, so a prompt's ids stay the server's."""

import hashlib
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image
from vllm.inputs import mm_input
from vllm.model_executor.model_loader import get_model_cls
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from tokenwire_backends.images import ImageFile, span_within
from tokenwire_backends.interface import Job, Tokenizer
from tokenwire_backends.loading.dry_run import DryRun
from tokenwire_backends.runtime.image_cache import ImageCache


@dataclass(frozen=True, slots=True)
class _Processed:
    item: Any  # These are the encoder's inputs.
    place: Any  # This `PlaceholderRange` counts from the start of the image's span.
    identity: str = ""  # vLLM keys its caches of KV and of encoder outputs by this.

    @property
    def nbytes(self) -> int:
        return sum(getattr(data, "nbytes", 0) for data in self.item.get_data().values())


class VllmVision:
    def __init__(self, engine: Any, tokenizer: Tokenizer, *, cached: bool) -> None:
        self._renderer, self._pieces = engine.renderer, tokenizer.vocabulary.pieces
        self.marker: str = get_model_cls(engine.model_config).get_placeholder_str("image", 1)
        self._marker_ids = tokenizer.encode(self.marker)
        self._lock = threading.Lock()  # vLLM gives its processor one thread.
        self.cache = ImageCache(self._prepare, _identified, enabled=cached)
        self.layout = DryRun(lambda image: self._process(image)["prompt_token_ids"])

    async def prompt(self, job: Job, ids: Sequence[int], salt: str | None) -> Any:
        images = await self.cache.entries(job)
        places = [
            replace(image.place, offset=span.start + image.place.offset)
            for span, image in zip(job.images, images, strict=True)
        ]
        return mm_input(
            list(ids),
            MultiModalKwargsItems({"image": [image.item for image in images]}),
            {"image": [image.identity for image in images]},
            {"image": places},
            cache_salt=salt,
        )

    def _prepare(self, file: ImageFile) -> _Processed:
        processed = self._process(file.decode())
        [item], [own] = processed["mm_kwargs"]["image"], processed["mm_placeholders"]["image"]
        span = span_within(processed["prompt_token_ids"], self._pieces)
        start, stop = max(own.offset, span.start), min(own.offset + own.length, span.stop)
        kept = slice(start - own.offset, stop - own.offset)
        is_embed = None if own.is_embed is None else own.is_embed[kept]
        return _Processed(item, PlaceholderRange(start - span.start, stop - start, is_embed))

    def _process(self, image: Image.Image) -> Any:
        prompt = {
            "prompt_token_ids": list(self._marker_ids),
            "multi_modal_data": {"image": [image]},
            "multi_modal_uuids": {"image": ["unused"]},  # This spares vLLM hashing the pixels.
        }
        with self._lock:
            [processed] = self._renderer.render_cmpl([prompt])
        return processed


async def _identified(image: _Processed, key: Hashable) -> _Processed:
    return replace(image, identity=hashlib.sha256(ascii(key).encode()).hexdigest())
