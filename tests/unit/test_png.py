"""A PNG's transparency at every depth. The files are written by the format's specification."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from tokenwire_server.preprocess.image_files import read_image

GREY, RGB, PALETTE, GREY_ALPHA, RGB_ALPHA = 0, 2, 3, 4, 6


def png(kind, depth, samples, **chunks):
    """Write samples of shape [row, column, channel], with these chunks before the pixels."""
    bits = samples[..., None] >> np.arange(depth)[::-1] & 1
    rows = np.packbits(bits.reshape(len(samples), -1), axis=1)
    header = struct.pack(">IIBB3x", samples.shape[1], len(samples), depth, kind)
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    data = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **chunks, "IDAT": pixels, "IEND": b""}.items():
        named = name.encode() + body
        data += len(body).to_bytes(4) + named + zlib.crc32(named).to_bytes(4)
    return data


def assert_shows(data, colours, opacity):
    """Compare a file with colours over white. Both arguments go from 0 to 1."""
    expected = 255 * (colours * opacity + 1 - opacity) * np.ones(3)
    np.testing.assert_allclose(np.array(read_image("image", data).decode()), expected, atol=1.5)


def near(key, depth):
    """Return one row with the key, and with colours that a careless comparison takes for it."""
    flipped = [key ^ (one << bit) for one in np.eye(len(key), dtype=int) for bit in range(depth)]
    scaled = np.array([key, key >> 8, key & 255, key * 257, (key & 255) << 8]) % 2**depth
    return np.concatenate([scaled, flipped])[None]


@pytest.mark.parametrize("value", [0, 1, 2, 200, 0x1234, 0x8080, 0xFFFF])
@pytest.mark.parametrize(
    ("kind", "depth"), [*((GREY, depth) for depth in (1, 2, 4, 8, 16)), (RGB, 8), (RGB, 16)]
)
def test_only_the_keys_own_colour_is_transparent(kind, depth, value):
    key = np.array([value] if kind == GREY else [value, value // 2, value + 3]) % 2**depth
    samples = near(key, depth)
    data = png(kind, depth, samples, tRNS=key.astype(">u2").tobytes())
    assert_shows(data, samples / (2**depth - 1), (samples != key).any(-1, keepdims=True))
    assert_shows(png(kind, depth, samples), samples / (2**depth - 1), 1)


@pytest.mark.parametrize("alphas", [[0], [255, 0], [100], [0, 0], [30, 200]], ids=str)
@pytest.mark.parametrize("depth", [1, 2, 4, 8])
def test_a_palettes_entries_have_their_own_opacity(depth, alphas):
    palette = np.random.default_rng(0).integers(200, size=(2**depth, 3), dtype=np.uint8)
    opacity = np.array(alphas + [255] * (len(palette) - len(alphas)))[None, :, None]
    samples = np.arange(len(palette))[None, :, None]
    data = png(PALETTE, depth, samples, PLTE=palette.tobytes(), tRNS=bytes(alphas))
    assert_shows(data, palette[None] / 255, opacity / 255)


@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize(("kind", "channels"), [(GREY_ALPHA, 2), (RGB_ALPHA, 4)])
def test_an_alpha_channel(kind, channels, depth):
    samples = np.random.default_rng(0).integers(256, size=(4, 4, channels)) * (2**depth // 255)
    shares = samples / (2**depth - 1)
    assert_shows(png(kind, depth, samples), shares[..., :-1], shares[..., -1:])


@pytest.mark.parametrize(("kind", "channels"), [(GREY, 1), (RGB, 3)])
def test_a_keyed_image_is_still_turned_upright(kind, channels):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 3
    samples = np.array([[[0x1234] * channels, [0x1235] * channels]])
    chunks = {"tRNS": b"\x12\x34" * channels, "eXIf": exif.tobytes().removeprefix(b"Exif\0\0")}
    assert_shows(png(kind, 16, samples, **chunks), samples[:, ::-1] / 65535, np.array([[[1], [0]]]))
