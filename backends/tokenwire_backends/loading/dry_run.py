"""Run a transformers image processor on an image's size alone.

Each family has its own rules for resizing and tiling, and few state them apart from the work on
pixels. So the family's own code runs on a blank image, which gives the tokens and the memory that
a real one would take in a few milliseconds.
"""

import math
import re
import sys
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tokenwire_backends.errors import first_line
from tokenwire_backends.images import MAX_IMAGE_MEMORY, ImageTooLarge, Layout, resampling_bytes
from tokenwire_backends.loading.blanks import BlankArray, BlankImage, MemoryTally, blank, tally

# These modules handle pixels.
_MODULES = re.compile(
    r"(transformers|vllm).*\.(image_|processing_|processors\.|feature_extraction_utils)"
    r"|torchvision\.transforms"
)
# A new array with fewer elements stays real, since it may describe the tiles.
_MIN_BLANK_ELEMENTS = 2**16
_TRIAL_SIZE = (256, 64)
_aten = torch.ops.aten
_FACTORIES = (_aten.zeros, _aten.ones, _aten.full, _aten.empty)


class DryRun:
    """A `Vision.layout` for `process`, which runs a processor on an image and returns its ids."""

    def __init__(self, process: Callable[[Image.Image], Sequence[int]]) -> None:
        self._process = process
        expected = process(Image.new("RGB", _TRIAL_SIZE))  # This also loads what it needs.
        _allow_blanks()
        if self(*_TRIAL_SIZE).ids != expected:
            raise NotImplementedError("its processor gives a blank image other tokens")

    def __call__(self, width: int, height: int) -> Layout:
        return copy_context().run(self._run, (width, height))

    def _run(self, size: tuple[int, int]) -> Layout:
        tally.set(memory := MemoryTally())
        try:
            with _BlankTensors():  # type: ignore[no-untyped-call]
                return Layout(self._process(BlankImage("RGB", size)), memory.peak)
        except Exception as error:
            if memory.peak > MAX_IMAGE_MEMORY:  # The libraries wrap errors in their own.
                raise ImageTooLarge from None
            raise ValueError(first_line(error.__cause__ or error)) from error


def _allow_blanks() -> None:
    """Let the processors that are loaded pass blanks on. Real images are handled as before.

    The functions that make an array or an image are the only ones that a subclass cannot override.
    """
    Image.fromarray = _from_array
    for name, module in list(sys.modules.items()):
        if _MODULES.match(name) and vars(module).get("np") is np:
            vars(module)["np"] = _Numpy()


def _from_array(obj: Any, mode: str | None = None, own: Any = Image.fromarray) -> Any:
    if not isinstance(obj, BlankArray):
        return own(obj, mode)
    image = BlankImage(own(np.array(obj[:1, :1]), mode).mode, obj.shape[1::-1])
    tally.get().borrow(obj.nbytes)  # Pillow first copies an array that is not contiguous.
    return image


def _array(own: Any, source: Any, dtype: Any = None, **options: Any) -> Any:
    first, outer = source, list[int]()
    while isinstance(first, list | tuple) and first:
        first, outer = first[0], [*outer, len(first)]
    if isinstance(first, BlankImage):
        first = first.pixels()
    elif not isinstance(first, BlankArray):
        return own(source, dtype, **options)
    if not outer and dtype in (None, first.dtype) and (own is not np.array or first is not source):
        return first
    return blank([*outer, *first.shape], dtype or first.dtype)


def _filled(own: Any, shape: Any, *arguments: Any, **options: Any) -> Any:
    if not tally.get(None) or math.prod(sides := np.ravel(shape).tolist()) < _MIN_BLANK_ELEMENTS:
        return own(shape, *arguments, **options)
    pixel = own(sides[-1], *arguments, **options)
    return blank(sides, pixel.dtype, pixel[0])


class _Numpy:
    """NumPy, whose functions for new arrays know blanks."""

    def __getattr__(self, name: str) -> Any:
        if name in ("array", "asarray", "ascontiguousarray"):
            return partial(_array, getattr(np, name))
        if name in ("zeros", "ones", "full"):
            return partial(_filled, getattr(np, name))
        return getattr(np, name)


class _BlankTensors(TorchDispatchMode):
    """An operation on a tensor that was made from a blank array gives another such tensor."""

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation.overloadpacket in _FACTORIES and math.prod(args[0]) >= _MIN_BLANK_ELEMENTS:
            return _blank_like(operation(*args, **kwargs | {"device": "meta"}))
        # A blank can be viewed in any shape, where real patches must be copied.
        copies = operation is _aten.view.default and args[0].is_floating_point()
        has_blanks = any(map(_is_blank, tree_leaves((args, kwargs))))
        if not has_blanks or (operation.is_view and not copies):
            return operation(*args, **kwargs)
        if operation._schema.is_mutable:
            return args[0] if _is_blank(args[0]) else operation(*args, **kwargs)
        shapes, options = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
        try:
            result = operation(*shapes, **options)
        except (NotImplementedError, RuntimeError):  # The result depends on the values.
            return operation(*args, **kwargs)
        result = tree_map_only(torch.Tensor, _blank_like, result)
        if "upsample" in operation.name():
            source, target = ((each.shape[-1], each.shape[-2]) for each in (args[0], result))
            # Torch also copies both images into a layout of four channels.
            padded = 4 * (math.prod(source) + math.prod(target))
            tally.get().borrow((resampling_bytes(source, target) + padded) * result.itemsize)
        return result


def _is_blank(value: Any) -> bool:
    is_tensor = isinstance(value, torch.Tensor) and value.numel()
    return bool(is_tensor and value.untyped_storage().data_ptr() in tally.get().addresses)


def _blank_like(meta: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(blank(meta.shape, f"i{meta.itemsize}")).view(meta.dtype)
