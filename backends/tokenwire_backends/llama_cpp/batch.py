"""Fill llama.cpp's batch with the tokens of a step, and with the embeddings of its images."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenwire_backends.llama_cpp.library import api, bind
from tokenwire_backends.runtime.runner import Segment

_clear = bind("llama_batch_ext_clear")
_add_token = bind("llama_batch_ext_add_token")
_add_embedding = bind("llama_batch_ext_add_embd")
_set_position = bind("llama_batch_ext_set_pos")
_want_logits = bind("llama_batch_ext_set_output_logits")

_FLOATS = ctypes.POINTER(ctypes.c_float)


class Embeddings(NamedTuple):
    """The features of an image's span, by the index of each token in it."""

    rows: Mapping[int, bytes]  # These are in float32. An ordinary token has none.
    # These are [token, axis]. On an axis that is `relative`, the span's own position is added.
    positions: NDArray[np.int64]
    relative: NDArray[np.int64]


def fill(batch: Any, segments: Sequence[Segment]) -> None:
    _clear(batch)
    position = ctypes.c_int32()
    for segment in segments:
        if segment.images:
            index = _add_with_images(batch, segment)
        else:
            first = segment.start + segment.position_shift
            for offset, token in enumerate(segment.token_ids):
                index = _added(_add_token(batch, segment.slot, token))
                position.value = first + offset
                _set_position(batch, index, position)
        for row in range(segment.logit_rows):
            _want_logits(batch, index - row, True)


def entries(segment: Segment) -> Iterator[tuple[bytes | None, Sequence[int]]]:
    """Yield each token's embedding, if it has one of an image, and its position on each axis."""
    for tokens, image, first in segment.runs():
        if not image:
            yield from ((None, (position,)) for position in range(first, first + len(tokens)))
            continue
        features: Embeddings = image.encoded.features
        for index in range(tokens.start - image.tokens.start, tokens.stop - image.tokens.start):
            axes = features.positions[index] + first * features.relative[index]
            yield features.rows.get(index), axes.tolist()


def _add_with_images(batch: Any, segment: Segment) -> int:
    """Return the index of the segment's last token."""
    for token, (row, axes) in zip(segment.token_ids, entries(segment), strict=True):
        if row:
            values = ctypes.cast(ctypes.c_char_p(row), _FLOATS)
            embedding = api.llama_embd(values, 1, len(row) // ctypes.sizeof(ctypes.c_float))
            index = _added(_add_embedding(batch, segment.slot, embedding))
        else:
            index = _added(_add_token(batch, segment.slot, token))
        _set_position(batch, index, (ctypes.c_int32 * 4)(*axes))
    return index


def _added(index: int) -> int:
    if index < 0:
        raise ValueError(f"llama.cpp refused a token for the batch (code {index})")
    return index
