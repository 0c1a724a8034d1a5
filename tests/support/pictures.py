"""Images that the tests draw, and chats about them."""

import base64
from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw


def noise(seed, size=(96, 64)):
    """Return coloured patches, which differ for each seed and in each direction."""
    patches = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.NEAREST)


def circle(colour):
    """It is wide, so that SmolVLM cuts it into few tiles."""
    image = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(image).ellipse((260, 20, 380, 140), fill=colour)
    return image


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def png(seed, size=(96, 64)):
    return saved(noise(seed, size))


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts):
    """Return a chat of one message, whose parts are texts and the bytes of images."""
    return [{"role": "user", "content": list(parts)}]
