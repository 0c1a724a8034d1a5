"""Images and arrays that have a size but no pixels, and that count the memory of real ones.

A blank array repeats one element. An operation that is not written here works on it as on any
array, and so is right but not free.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from tokenwire_backends.images import MAX_IMAGE_MEMORY, ImageTooLarge, resampling_bytes


class MemoryTally:
    """The bytes that a run would hold if its blanks were real."""

    def __init__(self) -> None:
        self.held = self.peak = 0
        self.addresses: set[int] = set()  # The element of each live blank array is at one of these.

    def hold(self, size: int, owner: object, address: int = 0) -> None:
        self.borrow(size)
        self.held += size
        self.addresses.add(address)
        weakref.finalize(owner, self._release, size, address)

    def borrow(self, size: int) -> None:
        """Count memory that one operation takes and gives back."""
        self.peak = max(self.peak, self.held + size)
        if self.peak > MAX_IMAGE_MEMORY:
            raise ImageTooLarge

    def _release(self, size: int, address: int) -> None:
        self.held -= size
        self.addresses.discard(address)


tally: ContextVar[MemoryTally] = ContextVar("tally")


def blank(shape: Sequence[int], dtype: Any, value: Any = 0) -> "BlankArray":
    element = np.full(1, value, dtype)
    tally.get().hold(math.prod(map(int, shape)) * element.itemsize, element, element.ctypes.data)
    return BlankArray(shape, element.dtype, element, strides=[0] * len(shape))


class BlankArray(np.ndarray[Any, Any]):
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or ufunc.signature or ufunc.nout > 1:
            return getattr(ufunc, method)(*map(np.asarray, inputs), **options)
        if outputs := options.pop("out", None):
            return outputs[0]
        value = ufunc(*map(_first, inputs), **options)
        return blank(np.broadcast_shapes(*map(np.shape, inputs)), value.dtype, value)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if own := _FUNCTIONS.get(function):
            return own(*arguments, **options)
        return super().__array_function__(function, types, arguments, options)

    def __setitem__(self, *_: Any) -> None:
        pass

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Any:
        return blank(self.shape, dtype, _first(self))

    def copy(self, *_: Any, **__: Any) -> Any:
        return self.astype(self.dtype)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        """Count a copy, which a real array needs after a transposition."""
        return super().reshape(*shape, **options).copy()


class BlankImage(Image.Image):
    def __init__(self, mode: str, size: Sequence[int]) -> None:
        super().__init__()
        width, height = self._size = int(size[0]), int(size[1])
        self._mode = mode
        # Pillow keeps four bytes for each pixel, and a pointer for each row.
        tally.get().hold((4 * width + 8) * height, self)

    @cached_property
    def im(self) -> Any:
        """Return real pixels, for an operation that is not written here."""
        return Image.new(self.mode, self.size).im

    def load(self) -> None:
        pass

    def resize(self, size: Any, *_: Any, **__: Any) -> "BlankImage":
        if min(size) < 1:
            raise ValueError("its shorter side would be resized to nothing")
        resized = BlankImage(self.mode, size)
        tally.get().borrow(resampling_bytes(self.size, resized.size))
        return resized

    def crop(self, box: Any = None) -> "BlankImage":
        left, top, right, bottom = map(round, box or (0, 0, *self.size))
        return BlankImage(self.mode, (right - left, bottom - top))

    def convert(self, mode: str | None = None, *_: Any, **__: Any) -> "BlankImage":
        return BlankImage(mode or self.mode, self.size)

    def copy(self) -> "BlankImage":
        return self.convert()

    def pixels(self) -> BlankArray:
        bands = len(self.getbands())
        array = blank((self.height, self.width, *[bands] * (bands > 1)), np.uint8)
        tally.get().borrow(array.nbytes)  # Pillow first joins its rows into `bytes`.
        return array


def _first(operand: Any) -> Any:
    """Return an array's first element. A Python number stays one, since it promotes differently."""
    return np.asarray(operand).flat[:1] if isinstance(operand, np.ndarray | list) else operand


def _concatenate(arrays: Sequence[Any], axis: int = 0, **_: Any) -> BlankArray:
    shape = list(np.shape(arrays[0]))
    shape[axis] = sum(np.shape(each)[axis] for each in arrays)
    return blank(shape, np.result_type(*map(_first, arrays)))


def _broadcast(array: BlankArray, shape: Sequence[int], **_: Any) -> BlankArray:
    return np.broadcast_to(np.asarray(array), shape).view(BlankArray)


def _pad(array: BlankArray, pad_width: Any, *_: Any, **__: Any) -> BlankArray:
    added = np.broadcast_to(pad_width, (array.ndim, 2)).sum(1)
    return blank(added + array.shape, array.dtype)


# `np.stack` and its kin end in `np.concatenate`.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.concatenate: _concatenate,
    np.pad: _pad,
    np.broadcast_to: _broadcast,
}
