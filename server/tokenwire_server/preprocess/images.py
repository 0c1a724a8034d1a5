"""Put a chat's images into its prompt, each as the tokens that its model lays out for it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from tokenwire_backends import Vocabulary
from tokenwire_backends.images import (
    MAX_IMAGE_MEMORY,
    ImageFile,
    ImageSpan,
    ImageTooLarge,
    Vision,
    span_within,
)
from tokenwire_server.core.errors import CallError, Reason, invalid
from tokenwire_server.core.types import Chat
from tokenwire_server.core.workers import current_tenant, wait_for
from tokenwire_server.preprocess.chat.conversation import IMAGE_STAND_IN, image_index
from tokenwire_server.preprocess.image_budget import ImageBudget, reporting_out_of_memory
from tokenwire_server.preprocess.image_files import decoding_bytes, read_image, too_large

# A layout is quick, but on vLLM it waits while the processor resizes another image.
_LAYOUT_THREADS = ThreadPoolExecutor(2, "image-layout")


@dataclass(frozen=True, slots=True)
class PromptImage:
    file: ImageFile
    ids: list[int]
    before: str  # The layout has this white space around its ids.
    after: str


class ImageLayouts:
    """The tokens of images. No layout is cached, since its timing would reveal others' sizes."""

    def __init__(self, vision: Vision, vocabulary: Vocabulary) -> None:
        self.marker, self._vocabulary = vision.marker, vocabulary
        self._layout = vision.layout
        self._budget = ImageBudget()
        self._any_special = next(iter(vocabulary.special_tokens()), "")

    def read(self, chat: Chat) -> list[PromptImage]:
        """Check each image against the limits and lay it out. None of them is decoded."""
        return [self._read(field, image.data) for field, image in chat.images()]

    def encode(
        self, text: str, images: Sequence[PromptImage], encode: Callable[[str], list[int]]
    ) -> tuple[list[int], list[PromptImage]]:
        """Return the ids of a text with stand-ins for some of `images`, and those in its order."""
        first, *rest = IMAGE_STAND_IN.split(self._spaced(text, images))
        ids, shown = encode(first), [images[image_index(each)] for each in rest[::2]]
        for image, following in zip(shown, rest[1::2], strict=True):
            # Tokenizers treat the start of a text specially, so this one follows a special token.
            is_special = image.ids[-1] in self._vocabulary.special_ids
            anchor = self._spelled(image.ids[-1:]) if is_special else self._any_special
            ids += image.ids + encode(anchor + following)[len(encode(anchor)) :]
        return ids, shown

    def spell(self, text: str, images: Sequence[PromptImage]) -> str:
        """Replace each stand-in with the text of its image's tokens."""
        spaced = self._spaced(text, images)
        return IMAGE_STAND_IN.sub(lambda m: self._spelled(images[image_index(m[0])].ids), spaced)

    def _read(self, field: str, data: bytes) -> PromptImage:
        file = read_image(field, data)
        try:
            with reporting_out_of_memory():
                layout = wait_for(_LAYOUT_THREADS.submit(self._layout, *file.size))
        except ImageTooLarge:
            raise too_large(field, *file.size) from None
        except ValueError as error:
            size = "{} by {} pixels".format(*file.size)
            raise invalid(field, f"the model takes no image of {size} ({error})") from None
        if (memory := max(layout.memory, decoding_bytes(*file.size))) > MAX_IMAGE_MEMORY:
            raise too_large(field, *file.size)
        file = replace(file, reserve=partial(self._budget.reserve, current_tenant(), memory))
        ids = list(layout.ids)
        span = span_within(ids, self._vocabulary.pieces)
        around = map(self._spelled, (ids[: span.start], ids[span.stop :]))
        return PromptImage(file, ids[span], *around)

    def _spaced(self, text: str, images: Sequence[PromptImage]) -> str:
        def spaced(stand_in: str) -> str:
            image = images[image_index(stand_in)]
            return image.before + stand_in + image.after

        return IMAGE_STAND_IN.sub(lambda match: spaced(match[0]), text)

    def _spelled(self, ids: Sequence[int]) -> str:
        return b"".join(self._vocabulary.pieces[token] for token in ids).decode(errors="replace")


def find_spans(ids: list[int], images: Sequence[PromptImage]) -> tuple[ImageSpan, ...]:
    """Find each image's ids in the final prompt, where the operator's hooks may have moved them."""
    spans, start = [], 0
    for image in images:
        length = len(image.ids)
        starts = (i for i in range(start, len(ids)) if ids[i] == image.ids[0])
        if (found := next((i for i in starts if ids[i : i + length] == image.ids), None)) is None:
            raise CallError(Reason.EXTENSION_FAILED, "an extension changed the tokens of an image")
        spans.append(ImageSpan(found, length, image.file))
        start = found + length
    return tuple(spans)
