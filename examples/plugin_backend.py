"""A backend of your own on Tokenwire's batch loop. Its engine need only turn tokens into logits.

This one counts: it follows each byte with the next. Register it in your package with

    [project.entry-points."tokenwire.backends"]
    counting = "plugin_backend:create"

and serve it with `tokenwire serve any-name --backend counting`.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenwire_backends import (
    TOKEN_CAPABILITIES,
    Backend,
    LoadOptions,
    LogitsModel,
    ModelInfo,
    Segment,
    Sizes,
    Vocabulary,
    batched_backend,
)

END = 256


class Bytes:
    vocabulary = Vocabulary(
        pieces=[*(bytes([byte]) for byte in range(END)), b""],
        special_ids=frozenset({END}),
        bos_id=None,
        adds_bos=False,
        adds_space=False,
        named_tokens={},
    )

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_plain(self, text: str, *, after_special: bool) -> list[int]:
        return self.encode(text)


class CountingModel(LogitsModel):
    """A model that keeps a list of tokens for each slot, where a real engine has its KV cache."""

    spare_slots = 4  # The prefix cache keeps this many finished sequences.

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._slots: defaultdict[int, list[int]] = defaultdict(list)

    def forward(self, segments: Sequence[Segment]) -> NDArray[np.float32]:
        following: list[int] = []
        for segment in segments:
            tokens = self._slots[segment.slot]
            tokens += segment.token_ids
            following += (token + 1 for token in tokens[len(tokens) - segment.logit_rows :])
        logits = np.zeros((len(following), END + 1), np.float32)
        logits[range(len(following)), np.array(following, int) % END] = 10
        return logits

    def copy(self, source: int, target: int, length: int) -> None:
        self._slots[target] = self._slots[source][:length]

    def truncate(self, slot: int, length: int) -> None:
        del self._slots[slot][length:]

    def free(self, slot: int) -> None:
        self._slots.pop(slot, None)


def create(options: LoadOptions) -> Backend:
    def load() -> tuple[CountingModel, Bytes, ModelInfo]:
        context, slots = options.context_length or 1024, options.slots
        sizes = Sizes(
            context_length=context,
            slots=slots,
            cache_tokens=options.cache_tokens or context * slots,
            batch_tokens=max(512, slots),
        )
        info = ModelInfo(
            context_length=context,
            max_concurrent=slots,
            end_ids=frozenset({END}),
            capabilities=TOKEN_CAPABILITIES,
            chat_template=None,
            sampling_defaults={"temperature": 0},
            fingerprint="counting",
            revision="",
            device="cpu",
            quantization="float32",
            versions={},
        )
        return CountingModel(sizes), Bytes(), info

    return batched_backend(load, options)
