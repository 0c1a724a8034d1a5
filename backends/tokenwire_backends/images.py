"""Images in a prompt. Each takes a span of its tokens, whose embeddings come from an encoder."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

# An image is open from its decoding to the end of its encoding. With two, those overlap.
MAX_OPEN_IMAGES = 2
MAX_IMAGE_MEMORY = 3 * 2**29  # The open images may take this many bytes together.


class ImageTooLarge(ValueError):
    """An image would take more than `MAX_IMAGE_MEMORY` alone."""


@dataclass(frozen=True, slots=True)
class ImageFile:
    """A caller's image, which is decoded only if no cache knows it."""

    digest: bytes  # This is the hash of the file's content.
    size: tuple[int, int]  # These are the width and the height of the upright image.
    # It returns the upright image in RGB. Its error is for the caller, and must pass as it is.
    decode: Callable[[], "Pixels"]
    # The image may be open only inside this, which waits for its tenant's turn and for memory.
    reserve: Callable[[], AbstractAsyncContextManager[None]] = nullcontext


@dataclass(frozen=True, slots=True)
class Layout:
    """What a model makes of an image of some size."""

    ids: Sequence[int]
    memory: int  # Resizing takes at most this many bytes, the decoded image included.


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """The tokens of a prompt that stand for one image."""

    start: int
    length: int
    file: ImageFile


class Vision(Protocol):
    """How a model lays an image out in a prompt. Any thread may call it."""

    @property
    def marker(self) -> str:
        """Return the text in a rendered chat that the layout replaces.

        If it is empty, the layout replaces all that the chat template writes for an image.
        """

    def layout(self, width: int, height: int) -> Layout:
        """Lay out an image with no work on pixels, or raise `ValueError` with the cause."""


def resampling_bytes(source: tuple[int, int], target: tuple[int, int]) -> int:
    """Return the most that a resize in two passes takes, beyond its two images.

    That is the image between the passes, and for each row and column the weights of the widest
    filter, which spans 7 pixels at 12 bytes each.
    """
    return (4 * target[0] + 8) * source[1] + 84 * sum(map(max, source, target))


def span_within(layout: Sequence[int], pieces: Sequence[bytes]) -> slice:
    """Return the part of a layout that is the image's span.

    White space at either end is not, since it may form one token with the text beside it.
    """
    kept = [index for index, token in enumerate(layout) if not pieces[token].isspace()]
    return slice(kept[0], kept[-1] + 1)
