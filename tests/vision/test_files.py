"""Images as phones and scanners save them, and those that are refused."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.pictures import asking, noise, png, saved
from tests.support.servers import refused
from tests.vision.conftest import GREEDY
from tokenwire._errors import translated_errors
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.preprocess.image_files import read_image

UPRIGHT = noise(0)
GREY = UPRIGHT.convert("L")
FIRST = "chat.messages[0].parts[0].image"
# A camera stores the image turned like this, and the tag says how to turn it back.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}
EXACT = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}, "PNG": {}}


@pytest.fixture
def client(served):
    return served("transformers").client


def turned(orientation, kind):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    return saved(UPRIGHT.transpose(STORED[orientation]), kind, exif=exif, **EXACT[kind])


def assert_read_as(data, expected):
    file = read_image("image", data)
    image = file.decode()
    assert (image.mode, image.size, file.size) == ("RGB", expected.size, expected.size)
    np.testing.assert_allclose(np.array(image), np.array(expected.convert("RGB"), int), atol=4)


@pytest.mark.parametrize("kind", EXACT)
@pytest.mark.parametrize("orientation", STORED)
def test_exif_turns_an_image_upright(kind, orientation):
    assert_read_as(turned(orientation, kind), UPRIGHT)


def with_hole(image):
    """Return the image with a transparent black corner, and how that looks on a white page."""
    holed, seen = image.convert("RGBA"), image.convert("RGB")
    holed.paste((0, 0, 0, 0), (0, 0, 16, 16))
    seen.paste("white", (0, 0, 16, 16))
    return holed, seen


SAVED_AS = {
    "greyscale JPEG": (saved(GREY, "JPEG", quality=100), GREY),
    "CMYK JPEG": (saved(UPRIGHT.convert("CMYK"), "JPEG", quality=100), UPRIGHT),
    "progressive JPEG": (saved(UPRIGHT, "JPEG", progressive=True, **EXACT["JPEG"]), UPRIGHT),
    "JPEG with a depth map": (
        saved(UPRIGHT, "MPO", save_all=True, append_images=[noise(1)], **EXACT["JPEG"]),
        UPRIGHT,
    ),
    "JPEG with a video after it": (saved(UPRIGHT, "JPEG", **EXACT["JPEG"]) + b"ftypmp42", UPRIGHT),
    "16-bit scan": (saved(Image.fromarray(np.array(GREY, np.uint16) * 257)), GREY),
    "1-bit scan": (saved(GREY.convert("1")), GREY.convert("1")),
    "transparent PNG": (saved(with_hole(UPRIGHT)[0]), with_hole(UPRIGHT)[1]),
    "transparent grey PNG": (saved(with_hole(GREY)[0].convert("LA")), with_hole(GREY)[1]),
    "transparent palette": (saved(with_hole(GREY)[0].quantize(method=2)), None),
    "transparent WebP": (
        saved(with_hole(UPRIGHT)[0], "WEBP", lossless=True),
        with_hole(UPRIGHT)[1],
    ),
    "animated WebP": (
        saved(UPRIGHT, "WEBP", save_all=True, append_images=[noise(1)], lossless=True),
        UPRIGHT,
    ),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_is_read_as_a_viewer_shows_it(name):
    data, expected = SAVED_AS[name]
    if expected:
        assert_read_as(data, expected)
    else:
        assert read_image("image", data).decode().getpixel((0, 0)) == (255, 255, 255)


def test_the_model_sees_the_upright_image(client):
    plain, sideways = (
        client.complete(messages=asking(data), **GREEDY) for data in (png(0), turned(6, "WEBP"))
    )
    assert sideways.token_ids == plain.token_ids
    assert sideways.logprobs[0].logprob == pytest.approx(plain.logprobs[0].logprob, abs=1e-4)


def claiming(width, height):
    """Return a PNG whose header has this size. Decoding it would fail, with another error."""
    data = png(0)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("parts", "field", "says"),
    [
        ([claiming(8193, 8192)], FIRST, "67117056 pixels; the limit is 67108864"),
        ([claiming(2**31 - 1, 2**31 - 1)], FIRST, "pixels"),
        ([png(0) + bytes(7 * 2**20)], FIRST, "bytes; the limit is 7340032"),
        ([b"not even an image"] * 33, "chat.messages", "33 images; the limit is 32"),
        ([png(0), *["a"] * 2**14], "chat.messages", "16385 parts"),
    ],
    ids=["pixels", "most pixels", "bytes", "images", "parts"],
)
def test_a_limit_refuses_before_decoding(client, parts, field, says):
    with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED", field) as caught:
        client.complete(messages=asking(*parts))
    assert says in caught.value.message


@pytest.mark.parametrize(
    "data",
    [b"", b"iVBORw0KGgo=", saved(UPRIGHT, "GIF"), saved(UPRIGHT, "TIFF"), b"<svg/>", b"%PDF-1.7"],
    ids=["empty", "base64", "GIF", "TIFF", "SVG", "PDF"],
)
def test_another_kind_of_file_is_named_as_such(client, data):
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", FIRST) as caught:
        client.complete(messages=asking(data))
    assert "is not a PNG, JPEG or WebP file" in caught.value.message


@pytest.mark.parametrize("kind", EXACT)
def test_a_file_that_is_cut_anywhere_is_refused(client, kind):
    data = saved(UPRIGHT, kind)
    for length in range(4, len(data) - 24, len(data) // 12):
        with refused("INVALID_ARGUMENT", "INVALID_FIELD", FIRST):
            client.complete(messages=asking(data[:length]), max_tokens=1)


@pytest.mark.parametrize(
    ("message", "options", "field"),
    [
        ({"content": "a", "parts": [{"text": "b"}]}, {}, "chat.messages[0].parts"),
        ({"parts": [{"text": ""}, {}]}, {}, "chat.messages[0].parts[1]"),
        (
            {"parts": [{"image": {"data": png(0)}}]},
            {"output": {"prompt_logprobs": 0}},
            "output.prompt_logprobs",
        ),
    ],
    ids=["both", "empty", "logprobs"],
)
def test_a_message_that_contradicts_itself(served, message, options, field):
    request = pb.GenerateRequest(chat={"messages": [{"role": "ROLE_USER", **message}]}, **options)
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", field), translated_errors():
        served("transformers").stub.Complete(request)
