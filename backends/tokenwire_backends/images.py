"""Images in a prompt. Each takes a span of its tokens, whose embeddings come from an encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels


@dataclass(frozen=True, slots=True)
class ImageFile:
    """A caller's image, which is decoded only if no cache knows it."""

    digest: bytes  # This is the hash of the file's content.
    size: tuple[int, int]  # These are the width and the height of the upright image.
    # It returns the upright image in RGB. Its error is for the caller, and must pass as it is.
    decode: Callable[[], "Pixels"]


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

    def layout(self, width: int, height: int) -> Sequence[int]:
        """Return the ids for an image of this size, or raise `ValueError` with the cause."""


def span_within(layout: Sequence[int], pieces: Sequence[bytes]) -> slice:
    """Return the part of a layout that is the image's span.

    White space at either end is not, since it may form one token with the text beside it.
    """
    kept = [index for index, token in enumerate(layout) if not pieces[token].isspace()]
    return slice(kept[0], kept[-1] + 1)
