"""Read a caller's image: first its header, and its pixels only if the encoder needs them."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile as OpenImage

from tokenwire_backends.images import MAX_IMAGE_MEMORY, ImageFile
from tokenwire_backends.loading import host
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, invalid
from tokenwire_server.preprocess.image_budget import reporting_out_of_memory, too_little_memory

_FORMATS = ("PNG", "JPEG", "WEBP")
_TURNED_SIDEWAYS = (5, 6, 7, 8)  # These are values of EXIF's orientation.
# Pillow multiplies the greys of each of these layouts by this, as it reads them.
_GREY_SCALES = {"L;2": 85, "L;4": 17, "I;16B": 1}
# A WebP file takes the most: the decoder's two canvases, the frame, the image and its upright copy.
_MAX_BYTES_PER_PIXEL = 21

# Our own limit is lower, and its error gives the figures.
Image.MAX_IMAGE_PIXELS = None


def read_image(field: str, data: bytes) -> ImageFile:
    """Check a file against the limits and find its size, without decoding it."""
    limits.check_size(field, data, limits.IMAGE_BYTES, "bytes")
    with _opened(field, data) as image:
        limits.check_count(field, image.width * image.height, limits.IMAGE_PIXELS, "pixels")
        width, height = image.size
        if decoding_bytes(width, height) > MAX_IMAGE_MEMORY:
            raise too_large(field, width, height)
        if image.format == "PNG":
            # Pillow decodes a PNG to reach the orientation, which may follow the pixels. With this
            # size, it decodes one pixel and skips the rest.
            image._size = (1, 1)
            image.tile = [tile._replace(extents=(0, 0, 1, 1)) for tile in image.tile]
        sideways = image.getexif().get(ExifTags.Base.Orientation) in _TURNED_SIDEWAYS
    size = (height, width) if sideways else (width, height)
    return ImageFile(hashlib.sha256(data).digest(), size, partial(_decode, field, data))


def decoding_bytes(width: int, height: int) -> int:
    """Return the most that decoding takes. The margin is for row pointers and row buffers."""
    return (width + 2) * (height + 2) * _MAX_BYTES_PER_PIXEL


def too_large(field: str, width: int, height: int) -> CallError:
    message = (
        f"an image of {width} by {height} pixels takes more than {MAX_IMAGE_MEMORY >> 20} MiB to "
        "decode and resize for this model; scale it down, or pad it if it is thin"
    )
    return CallError(Reason.LIMIT_EXCEEDED, message, field=field, limit=MAX_IMAGE_MEMORY)


def _decode(field: str, data: bytes) -> Image.Image:
    """Return the image as a viewer shows it on a white page."""
    with _opened(field, data) as file:
        image = ImageOps.exif_transpose(_in_eight_bits(file, data))
    del file  # It holds its own pixels, and a WebP decoder's too.
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_eight_bits(file: OpenImage, data: bytes) -> Image.Image:
    """Return a PNG of another depth with 8 bits a sample, and with its transparency key applied.

    A key names a colour at the file's own depth, but Pillow compares it with samples of 8 bits.
    """
    layout = file.tile[0].args if file.format == "PNG" else None
    if layout not in (*_GREY_SCALES, "RGB;16B"):
        return file
    file.load()
    key = file.info.pop("transparency", None)
    # Pillow's own conversion would clip 16-bit greys, which leaves a white page.
    image = file.point(lambda value: value / 257).convert("L") if layout == "I;16B" else file
    if key is None:
        return image
    if layout == "RGB;16B":
        # Pillow keeps each sample's high byte. Read in the other byte order, it keeps the low one.
        with Image.open(BytesIO(data), formats=["PNG"]) as swapped:
            swapped.tile = [tile._replace(args="RGB;16L") for tile in swapped.tile]
            high, low = np.divmod(key, 256)
            keyed = (np.asarray(file) == high).all(-1) & (np.asarray(swapped) == low).all(-1)
    else:
        keyed = np.asarray(file) == key * _GREY_SCALES[layout]
    image.paste("white", mask=Image.fromarray(keyed))
    return image


@contextmanager
def _opened(field: str, data: bytes) -> Iterator[OpenImage]:
    try:
        with reporting_out_of_memory(), Image.open(BytesIO(data), formats=_FORMATS) as image:
            yield image
    except CallError:
        raise
    except UnidentifiedImageError:
        raise invalid(field, "is not a PNG, JPEG or WebP file; send the file's bytes") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        # WebP's decoder allocates two canvases as it opens a file, and does not say why it fails.
        if (free := host.free_memory()) < (canvases := 8 * _webp_pixels(data)) <= MAX_IMAGE_MEMORY:
            raise too_little_memory(canvases, free) from None
        raise invalid(field, f"is damaged ({error})") from None


def _webp_pixels(data: bytes) -> int:
    """Return the pixels that a WebP file's header states, or 0 for any other file."""

    def bits(byte: int, shift: int, count: int) -> int:
        return int.from_bytes(data[byte : byte + 4], "little") >> shift & (1 << count) - 1

    return {
        b"WEBPVP8 ": bits(26, 0, 14) * bits(28, 0, 14),
        b"WEBPVP8L": (bits(21, 0, 14) + 1) * (bits(21, 14, 14) + 1),
        b"WEBPVP8X": (bits(24, 0, 24) + 1) * (bits(27, 0, 24) + 1),
    }.get(data[8:16], 0)
