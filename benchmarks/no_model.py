"""The `tokenwire` command over a runner with no model, which leaves only the server's overhead.

The runner is given its sampled tokens. MODEL is the milliseconds that a step waits, as it would for
a GPU.
"""

import itertools
import random
import sys
import time
from collections.abc import Sequence as Items
from unittest import mock

from tokenwire.cli import main
from tokenwire_backends import LoadOptions, ModelInfo, Vocabulary
from tokenwire_backends.runtime.costs import StepCosts
from tokenwire_backends.runtime.engine import BatchedBackend, LoadedModel
from tokenwire_backends.runtime.loop import BatchLoop, loop_capabilities
from tokenwire_backends.runtime.runner import KvStore, Sampled, Scheduled
from tokenwire_backends.runtime.sequence import Sequence
from tokenwire_backends.runtime.sizing import Sizes

VOCAB_SIZE = 32_768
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


class _GivenTokens(KvStore):
    block_size, spare_slots = 16, 4096

    def __init__(self, slots: int, step_seconds: float) -> None:
        self.sizes = Sizes(
            context_length=_CONTEXT, slots=slots, cache_tokens=_CONTEXT * slots, batch_tokens=2048
        )
        self.kv_store, self._step_seconds = self, step_seconds
        self._tokens = itertools.cycle(random.Random(0).choices(range(VOCAB_SIZE), k=100_003))

    def run(self, batch: Items[Scheduled]) -> list[Sampled]:
        if self._step_seconds:
            time.sleep(self._step_seconds)
        return [Sampled([next(self._tokens)] if each.segment.logit_rows else []) for each in batch]

    def batch_key(self, adapter: str) -> str:
        return ""

    def forget(self, sequence: Sequence) -> None:
        """Do nothing, since the runner keeps no state for a sequence."""

    def close(self) -> None:
        """Do nothing, since the runner holds no resources."""


def _create(_: str, options: LoadOptions) -> BatchedBackend:
    info = ModelInfo(
        context_length=_CONTEXT,
        max_concurrent=options.slots,
        end_ids=frozenset(),
        capabilities=loop_capabilities(exact=True),
        chat_template=None,
        sampling_defaults={},
        fingerprint="",
        revision="",
        device="cpu",
        quantization="",
        versions={},
    )
    runner = _GivenTokens(options.slots, float(options.model) / 1000)
    # These are the costs of a GPU, on which draft tokens are cheap, so prompt lookup runs.
    loop = BatchLoop(runner, options, StepCosts({1: 1, 16: 1}))
    return BatchedBackend(lambda: LoadedModel(info, _Words(), loop))


if __name__ == "__main__":
    # Left to choose a backend, the command would ask the hub about MODEL.
    with mock.patch("tokenwire_backends.registry.create_backend", _create):
        main([*sys.argv[1:], "--backend=python"])
