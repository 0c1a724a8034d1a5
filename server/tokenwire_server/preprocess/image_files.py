"""Read a caller's image: first its header, and its pixels only if the encoder needs them."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from tokenwire_backends.images import ImageFile
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, invalid

_FORMATS = ("PNG", "JPEG", "WEBP")
_TURNED_SIDEWAYS = (5, 6, 7, 8)  # These are values of EXIF's orientation.

# Our own limit is lower, and its error gives the figures.
Image.MAX_IMAGE_PIXELS = None


def check_limits(field: str, data: bytes) -> None:
    """Refuse a file by its size and its header alone."""
    limits.check_size(field, data, limits.IMAGE_BYTES, "bytes")
    with _opened(field, data) as image:
        limits.check_count(field, image.width * image.height, limits.IMAGE_PIXELS, "pixels")


def read_image(field: str, data: bytes) -> ImageFile:
    """A PNG may state its orientation after its pixels, so this can take as long as decoding."""
    with _opened(field, data) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation) in _TURNED_SIDEWAYS
        size = (image.height, image.width) if sideways else image.size
    return ImageFile(hashlib.sha256(data).digest(), size, partial(_decode, field, data))


def _decode(field: str, data: bytes) -> Image.Image:
    """Return the image as a viewer shows it on a white page."""
    with _opened(field, data) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode == "I;16":  # Pillow would clip these to 8 bits, which leaves a white page.
            image = image.point(lambda value: value / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image.convert("RGB")


@contextmanager
def _opened(field: str, data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            yield image
    except CallError:
        raise
    except UnidentifiedImageError:
        raise invalid(field, "is not a PNG, JPEG or WebP file; send the file's bytes") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise invalid(field, f"is damaged ({error})") from None
