"""An image's tokens and memory from its size alone, against the library's run on real pixels."""

import tracemalloc
from pathlib import Path

import pytest
import transformers
from PIL import Image, ImageOps

from tests.support import tiny_vision
from tests.support.pictures import asking, png
from tokenwire_backends import LoadOptions
from tokenwire_backends.images import ImageTooLarge
from tokenwire_backends.loading import host
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.loading.dry_run import DryRun
from tokenwire_backends.transformers.vision.processor import ImageProcessor

MIB = 2**20
# These are the settings of released models.
PROCESSORS = {
    "LLaVA": ("CLIP", {"size": {"shortest_edge": 336}, "crop_size": 336}),
    "padded LLaVA": ("Llava", {"do_pad": True}),
    "SmolVLM": ("Idefics3", {"size": {"longest_edge": 2048}}),
    "Qwen3-VL": ("Qwen2VL", {"patch_size": 16, "min_pixels": 2**16, "max_pixels": 2**24}),
    "Gemma 3": ("Gemma3", {"size": {"height": 896, "width": 896}}),
    "Gemma 4": ("Gemma4", {}),
    "Mistral 3": ("Pixtral", {"size": {"longest_edge": 1540}}),
}


def processing(name):
    """Return a function that gives the shape of an image's pixels in place of its ids."""
    kind, settings = PROCESSORS[name]
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    return lambda image: list(processor(image, return_tensors="pt")["pixel_values"].shape)


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_large_image_is_laid_out_with_no_pixels(name):
    layout = DryRun(processing(name))
    tracemalloc.start()  # NumPy reports its arrays to this.
    try:
        assert layout(7000, 5000).memory > 7000 * 5000 * 4
        assert tracemalloc.get_traced_memory()[1] < 2 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "size"), [("LLaVA", (1920, 1)), ("padded LLaVA", (60_000, 1)), ("Gemma 3", (1, 10**6))]
)
def test_a_size_between_the_steps_counts(name, size):
    with pytest.raises(ImageTooLarge):
        DryRun(processing(name))(*size)


def test_turning_a_blank_upright_makes_no_pixels(monkeypatch):
    """vLLM does this before it calls a processor."""
    layout = DryRun(lambda image: ImageOps.exif_transpose(image).size)
    monkeypatch.delattr(Image, "new")
    assert layout(7000, 5000).ids == (7000, 5000)


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 2**10


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="it reads Linux's peak")
@pytest.mark.parametrize(
    ("name", "size"),
    [("LLaVA", (100, 1)), ("SmolVLM", (4000, 3000)), ("Qwen3-VL", (2000, 1500))],
)
def test_the_memory_is_that_of_a_real_run(name, size):
    layout = DryRun(process := processing(name))(*size)
    host.return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    assert process(Image.new("RGB", size, "red")) == layout.ids
    # The allocator keeps some of what is freed.
    assert 0.6 * layout.memory < resident("VmHWM") - before < layout.memory + 100 * MIB


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_each_family_gets_its_own_tokens_at_any_size(tiny, family):
    if family in tiny_vision.NEED_TORCHVISION:
        pytest.importorskip("torchvision", reason="this family's processor needs torchvision")
    [folder], reference = tiny(family)
    checkpoint = Checkpoint(LoadOptions(model=str(folder)))
    processor = ImageProcessor(checkpoint, checkpoint.tokenizer().vocabulary.pieces)
    for size in ((5, 5), (17, 900), (127, 129), (640, 480), (1001, 333), (2400, 40)):
        expected, ids = reference.ids(asking(png(0, size))), processor.layout(*size).ids
        # White space at a layout's end may join the text beside it.
        assert "".join(map(chr, ids[1:-1])) in "".join(map(chr, expected))
        assert ids.count(token := max(ids, key=ids.count)) == expected.count(token)
