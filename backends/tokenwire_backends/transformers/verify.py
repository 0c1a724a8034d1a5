"""Check a way of running a step against the model's own forward pass, before it serves."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from tokenwire_backends.errors import EngineDead, LoadError, first_line
from tokenwire_backends.runtime.host_sampling import LogitsModel
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.device import fatal_device_errors

log = logging.getLogger(__name__)

TRIAL_TEXT = "The quick brown fox jumps over the lazy dog."
TRIAL_SIZES = Sizes(context_length=32, slots=3, cache_tokens=64, batch_tokens=32)
FLOAT32_TOLERANCE = 1e-3
_SAMPLES_WITH_EXPERTS = 4
# The trial's sequence is fed in these chunks. It crosses from one KV block into an earlier one.
_CHUNKS = ((0, 3), (3, 17), (17, 18))
_LENGTH = _CHUNKS[-1][1]
_OWN_BLOCKS, _NEIGHBOUR_BLOCKS = [2, 0], [1]
_FIRST_BLOCK = 3  # The first chunk is computed here, and the sequence goes on from a copy.


class Attempts:
    """Optimizations that are tried at startup, and that the model does without if they fail."""

    def __init__(self) -> None:
        self.failures: dict[str, str] = {}  # Each failed attempt's name maps to its cause.

    @contextmanager
    def attempt(self, name: str, what: str) -> Iterator[ExitStack]:
        """If the block raises, run the undo steps that it has pushed, warn, and carry on."""
        undo = ExitStack()
        try:
            with fatal_device_errors():
                yield undo
        except EngineDead as error:
            hint = "serve the model with --backend vllm"
            raise LoadError(f"the device failed while it tried {what} ({error}); {hint}") from error
        except Exception as error:
            undo.close()
            if first_line(error) not in self.failures.values():
                log.warning("this model cannot take %s: %s", what, first_line(error))
            self.failures[name] = first_line(error)


class Trial(Attempts):
    """The startup check. It must be created while the model still has its own attention."""

    def __init__(
        self,
        model: Any,
        loras: Iterable[str],
        device: torch.device,
        sample_ids: list[int],
        *,
        quantized: bool,
    ) -> None:
        super().__init__()
        self._loras = list(loras)
        self._float32 = model.dtype == torch.float32
        # Two runs round their activations differently, which in 8 or 16 bits moves logits by 3-5%.
        self._tolerance = 0.15 if quantized else FLOAT32_TOLERANCE if self._float32 else 0.1
        # It can also send a token to another expert. Unlike a fault, that depends on the text.
        samples = 1
        has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
        if has_experts and (quantized or not self._float32):
            self._tolerance, samples = 0.15, _SAMPLES_WITH_EXPERTS
        self._samples: list[tuple[list[int], Logits]] = []
        for skipped in range(samples):
            ids = (sample_ids * 2 * _LENGTH)[skipped : skipped + _LENGTH]
            with torch.inference_mode():
                output = model(input_ids=torch.tensor([ids], device=device))
            self._samples.append((ids, output.logits[0].float().cpu().numpy()))
        self._ids, self._expected = self._samples[0]
        self.vocab_size: int = self._expected.shape[1]

    def check(self, model: LogitsModel) -> None:
        """Raise if the model's logits are wrong on every sample."""
        for sample in self._samples:
            self._ids, self._expected = sample
            if (error := self.error_of(model)) <= self._tolerance:
                return
        self._judge(error)

    def check_decode(self, model: LogitsModel, batch_size: int) -> None:
        """Repeat the last step of `check`, as the last of a larger batch on a paged model."""
        neighbour = Segment(0, 0, self._ids[-1:], 0, block_table=_NEIGHBOUR_BLOCKS)
        own = Segment(1, _LENGTH - 1, self._ids[-1:], 1, block_table=_OWN_BLOCKS)
        actual = model.forward([*[neighbour] * (batch_size - 1), own])
        self.compare(actual, self._expected[-1:])

    def compare(self, actual: Logits, expected: Logits) -> None:
        self._judge(self._error(actual, expected))

    def error_of(self, model: LogitsModel) -> float:
        """Compute the logits in chunks behind an unrelated neighbour, and return their error."""
        errors = []
        # A neighbour's LoRA must not reach the other rows.
        for adapter in (*self._loras[:1], ""):
            rows = []
            for step, (start, stop) in enumerate(_CHUNKS):
                neighbour = Segment(0, step, [self._ids[-1 - step]], 0, adapter, _NEIGHBOUR_BLOCKS)
                slot, blocks = (1, _OWN_BLOCKS) if start else (2, [_FIRST_BLOCK])
                own = Segment(slot, start, self._ids[start:stop], stop - start, "", blocks)
                rows.append(model.forward([neighbour, own]).copy())
                if not start:
                    model.copy(slot, 1, stop)
                    model.copy_block(_FIRST_BLOCK, _OWN_BLOCKS[0])
                    model.free(slot)
            model.free(0)
            model.free(1)
            errors.append(self._error(np.concatenate(rows), self._expected))
        return float(np.max(errors))  # Unlike `max`, this keeps a NaN.

    def _error(self, actual: Logits, expected: Logits) -> float:
        # An offset that a whole row shares means nothing, and can be large enough to hide a fault.
        # In 16 bits it stays, since the logits' own rounding grows with it.
        if self._float32:
            actual, expected = (rows - rows.mean(1, keepdims=True) for rows in (actual, expected))
        return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

    def _judge(self, error: float) -> None:
        if not error <= self._tolerance:
            raise ValueError(f"its logits differ from a plain forward pass by {error:.1%}")
