"""`tokenwire` with an engine that takes no time, so that what is left is our own cost.

MODEL is `backend`, which skips the batch loop, or `runner`, which sits under it.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from unittest import mock

import numpy as np

from tokenwire.cli import main
from tokenwire_backends import Job, LoadOptions, ModelFacts, Step, Vocabulary
from tokenwire_backends.runtime.engine import BatchedBackend, LoadedModel
from tokenwire_backends.runtime.host_sampling import LogitsModel
from tokenwire_backends.runtime.loop import BatchLoop, loop_capabilities
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sizing import Sizes

VOCAB_SIZE = 1024
_CONTEXT = 2**15


class _Words:
    vocabulary = Vocabulary(
        pieces=[b" w%d" % token for token in range(VOCAB_SIZE)],
        special_ids=frozenset(),
        bos_id=None,
        adds_bos=False,
        adds_space=False,
        named_tokens={},
    )

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_plain(self, text: str, *, after_special: bool) -> list[int]:
        return self.encode(text)


class _InstantModel(LogitsModel):
    block_size, spare_slots = 16, 48

    def __init__(self, slots: int) -> None:
        self.sizes = Sizes(
            context_length=_CONTEXT, slots=slots, cache_tokens=_CONTEXT * slots, batch_tokens=2048
        )
        self._logits = np.random.default_rng(0).random((4096, VOCAB_SIZE), np.float32)

    def forward(self, segments: Sequence[Segment]) -> Logits:
        return self._logits[: sum(segment.logit_rows for segment in segments)].copy()


class _InstantBackend(BatchedBackend):
    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        for position in range(job.max_tokens):
            yield Step((position % VOCAB_SIZE,))
            await asyncio.sleep(0)


def _create(_: str, options: LoadOptions) -> BatchedBackend:
    facts = ModelFacts(
        context_length=_CONTEXT,
        max_concurrent=options.slots,
        end_ids=frozenset(),
        capabilities=loop_capabilities(float32=True),
        chat_template=None,
        sampling_defaults={},
        fingerprint="",
        revision="",
        device="cpu",
        quantization="",
        versions={},
    )
    loaded = LoadedModel(
        facts, _Words(), BatchLoop.for_model(_InstantModel(options.slots), options)
    )
    return (BatchedBackend if options.model == "runner" else _InstantBackend)(lambda: loaded)


if __name__ == "__main__":
    with mock.patch("tokenwire_server.command.create_backend", _create):
        main()
