"""Images on llama.cpp, through its `mtmd` library.

That library's helpers would decode an image by themselves, for one sequence. Here it only encodes,
and the embeddings join the batch loop's steps.
"""

import ctypes
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from llama_cpp import mtmd_cpp

from tokenwire_backends.errors import JobFailed, LoadError, Unsupported
from tokenwire_backends.images import ImageFile, Layout, resampling_bytes, span_within
from tokenwire_backends.interface import Vocabulary
from tokenwire_backends.llama_cpp.batch import Embeddings
from tokenwire_backends.llama_cpp.bindings import Model
from tokenwire_backends.llama_cpp.library import (
    api,
    forget_errors,
    log_callback,
    operator_name,
    take_error,
)
from tokenwire_backends.runtime.sequence import EncodedImage

mtmd: Any = mtmd_cpp

# llama.cpp gives an image's embeddings no ids. They get the one that transformers gives them.
_PLACEHOLDERS = ("<|image_pad|>", "<image_soft_token>", "<|image|>", "<image>", "[IMG]")
_LONG_OPERATORS = (b"MUL_MAT", b"FLASH_ATTN_EXT")
# `mtmd` does not tell the size that it resizes to. SmolVLM has the most pixels for a token.
_MAX_PIXELS_PER_TOKEN = 64 * 64
# It holds the source in up to four copies of bytes, and the result in two and then two of floats.
_BYTES_PER_SOURCE_PIXEL, _BYTES_PER_RESIZED_PIXEL = 12, 30


class _Chunks:
    """An image as `mtmd` lays it out: tiles of pixels, and the tokens around and between them."""

    def __init__(self, context: Any, size: tuple[int, int], pixels: bytes | None) -> None:
        """Without pixels, the chunks give only their sizes."""
        self._pointer = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, self._pointer)
        data = ctypes.cast(pixels or 0, ctypes.POINTER(ctypes.c_uint8))  # type: ignore[arg-type]
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(mtmd.mtmd_bitmap_init(*size, data))
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), add_special=False, parse_special=True)
        try:
            if mtmd.mtmd_tokenize(context, self._pointer, text, bitmaps, 1):
                raise ValueError(take_error())
        finally:
            mtmd.mtmd_bitmap_free(bitmaps[0])

    def __iter__(self) -> Iterator[tuple[Any, int, list[int] | None]]:
        """Yield each chunk, its number of tokens and, unless it is a tile, their ids."""
        for index in range(mtmd.mtmd_input_chunks_size(self._pointer)):
            chunk, ids = mtmd.mtmd_input_chunks_get(self._pointer, index), None
            count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                ids = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.c_size_t())[:count]
            yield chunk, count, ids


class MtmdEncoder:
    marker = ""  # `mtmd` adds the tokens that open and close an image.

    def __init__(
        self,
        path: Path,
        model: Model,
        vocabulary: Vocabulary,
        *,
        threads: int,
        gpu: bool,
        exact: bool,
    ) -> None:
        self._pieces, self._width = vocabulary.pieces, model.input_width
        spelled = vocabulary.special_tokens()
        self._placeholder = next((spelled[name] for name in _PLACEHOLDERS if name in spelled), 0)
        self._pause: Callable[[], None] | None = None
        self._interruption: BaseException | None = None
        parameters = mtmd.mtmd_context_params_default()
        parameters.use_gpu, parameters.n_threads, parameters.print_timings = gpu, threads, False
        if exact:
            parameters.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if not gpu:
            parameters.cb_eval = self._callback = api.ggml_backend_sched_eval_callback(
                self._on_node
            )
        forget_errors()
        mtmd.mtmd_helper_log_set(log_callback, None)
        self._context = mtmd.mtmd_init_from_file(bytes(path), model.pointer, parameters)
        if not self._context:
            hint = "give the mmproj file that was converted with this model"
            raise LoadError(f"llama.cpp cannot load --mmproj {path.name} ({take_error()}); {hint}")
        weakref.finalize(self, _free, self._context, model).atexit = False
        if not mtmd.mtmd_support_vision(self._context):
            raise LoadError(f"--mmproj {path.name} encodes no images; leave it out")
        self.uses_mrope = bool(mtmd.mtmd_decode_use_mrope(self._context))
        self._bidirectional = bool(mtmd.mtmd_decode_use_non_causal(self._context, None))

    def layout(self, width: int, height: int) -> Layout:
        ids = self._ids(_Chunks(self._context, (width, height), None))
        pixels = len(ids) * _MAX_PIXELS_PER_TOKEN
        # The result is square, or else has the image's shape.
        widest = math.isqrt(pixels * max(width, height) // height)
        memory = width * height * _BYTES_PER_SOURCE_PIXEL + pixels * _BYTES_PER_RESIZED_PIXEL
        return Layout(ids, memory + resampling_bytes((width, height), (widest, 1)))

    def prepare(self, file: ImageFile) -> _Chunks:
        pixels = file.decode().tobytes()
        try:
            return _Chunks(self._context, file.size, pixels)
        except ValueError as error:  # It lays out some thin images that it cannot resize.
            why = "takes no image of {} by {} pixels ({})".format(*file.size, error)
            raise Unsupported("chat.messages", why) from None

    def encode(self, prepared: _Chunks, pause: Callable[[], None]) -> EncodedImage:
        span = span_within(self._ids(prepared), self._pieces)
        rows: dict[int, bytes] = {}
        fixed: list[Sequence[int]] = []
        relative: list[Sequence[int]] = []
        blocks, position = [], -span.start
        for chunk, count, ids in prepared:
            if ids is None:
                tokens = range(len(fixed) - span.start, len(fixed) - span.start + count)
                rows.update(zip(tokens, self._encode_tile(chunk, count, pause), strict=True))
                blocks += [tokens] * self._bidirectional
            at_0, at_1 = (self._positions(chunk, count, position + more) for more in (0, 1))
            fixed += at_0
            relative += np.subtract(at_1, at_0).tolist()
            position += mtmd.mtmd_input_chunk_get_n_pos(chunk)
        features = Embeddings(rows, np.array(fixed[span]), np.array(relative[span]))
        shift = position + span.start - len(fixed)
        return EncodedImage(features, sum(map(len, rows.values())), shift, blocks)

    def _ids(self, chunks: _Chunks) -> list[int]:
        return [token for _, count, ids in chunks for token in ids or [self._placeholder] * count]

    def _positions(self, chunk: Any, count: int, first: int) -> list[Sequence[int]]:
        tile = self.uses_mrope and mtmd.mtmd_input_chunk_get_tokens_image(chunk)
        if not tile:
            return [(position,) * 4 for position in range(first, first + count)]
        places = (mtmd.mtmd_image_tokens_get_decoder_pos(tile, first, i) for i in range(count))
        return [(each.t, each.y, each.x, each.z) for each in places]

    def _encode_tile(self, chunk: Any, count: int, pause: Callable[[], None]) -> list[bytes]:
        pause()
        self._pause = pause
        failed = mtmd.mtmd_encode_chunk(self._context, chunk)
        self._pause = None
        interruption, self._interruption = self._interruption, None
        if interruption:
            raise interruption
        if failed:
            raise JobFailed(f"llama.cpp cannot encode an image: {take_error()}")
        size = self._width * ctypes.sizeof(ctypes.c_float)
        data = ctypes.string_at(mtmd.mtmd_get_output_embd(self._context), count * size)
        return [data[start : start + size] for start in range(0, len(data), size)]

    def _on_node(self, node: int, asks: bool, _: object) -> bool:
        """Pause after each long operator. An error cannot pass through C, so it waits here."""
        if asks:
            return operator_name(node) in _LONG_OPERATORS
        try:
            if self._pause and not self._interruption:
                self._pause()
        except BaseException as error:
            self._interruption = error
        return not self._interruption


def _free(context: Any, _model: Model) -> None:
    """The context reads its model's vocabulary, so that must outlive it."""
    mtmd.mtmd_free(context)
