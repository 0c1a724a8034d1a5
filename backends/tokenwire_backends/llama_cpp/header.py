"""What kind of model a GGUF file holds, which must be known before that is loaded."""

import ctypes
from dataclasses import dataclass

from tokenwire_backends.llama_cpp.library import api
from tokenwire_backends.loading.gguf.file import GgufFile


@dataclass(frozen=True)
class Header:
    pooling_type: int
    is_causal: bool
    token_types: int
    has_pooler: bool  # A classification head has this dense layer, and then its output.
    has_classifier: bool
    dense_layers: int  # These follow the pooling.


def read_header(file: GgufFile) -> Header:
    stated = file.setting("pooling_type")
    # llama.cpp's own writer stores "unspecified", which is -1, without its sign.
    pooling_type = ctypes.c_int32(stated if isinstance(stated, int) else 0).value
    return Header(
        pooling_type=max(pooling_type, api.LLAMA_POOLING_TYPE_NONE),
        is_causal=file.setting("attention.causal") is not False,
        token_types=file.metadata.get("tokenizer.ggml.token_type_count") or 1,
        has_pooler="cls.weight" in file.tensors,
        has_classifier="cls.output.weight" in file.tensors,
        dense_layers=sum(f"dense_{n}.weight" in file.tensors for n in (2, 3)),
    )
