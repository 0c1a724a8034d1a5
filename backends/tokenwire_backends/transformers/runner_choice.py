"""Pick the fastest runner that reproduces the model's own forward pass.

Architectures are too many to list and keep growing, so each candidate is tried on the model itself.
"""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from tokenwire_backends.runtime.runner import Logits, Runner, Segment
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.errors import LoadError, first_line
from tokenwire_backends.transformers.adapters import Adapters
from tokenwire_backends.transformers.packed_runner import PackedRunner
from tokenwire_backends.transformers.serial_runner import SerialRunner

log = logging.getLogger(__name__)

RunnerFactory: TypeAlias = Callable[[Sizes], PackedRunner | SerialRunner]

_TRIAL_SIZES = Sizes(context_length=16, slots=2, cache_tokens=32, batch_tokens=32)
_TRIAL_LENGTH = 8


def choose_runner(
    model: Any, adapters: Adapters, device: torch.device, sample_ids: list[int]
) -> tuple[RunnerFactory, int]:
    """How to make the runner, and the bytes of cache that it needs for a token."""
    ids = (sample_ids * _TRIAL_LENGTH)[:_TRIAL_LENGTH]
    with torch.inference_mode():
        output = model(input_ids=torch.tensor([ids], device=device))
    expected = output.logits[0].float().cpu().numpy()
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1

    candidates: list[RunnerFactory] = [
        partial(PackedRunner, model, adapters, device),
        partial(SerialRunner, model, adapters, device),
        partial(SerialRunner, model, adapters, device, token_by_token=True),
    ]
    objections: list[str] = []
    for candidate in candidates:
        try:
            with closing(candidate(_TRIAL_SIZES)) as runner:
                error = np.linalg.norm(_trial(runner, ids) - expected) / np.linalg.norm(expected)
                if not error <= tolerance:
                    raise ValueError(f"its logits differ from a plain forward pass by {error:.1%}")
                if objections:
                    log.info("requests take turns in each step on this model: %s", objections[0])
                return candidate, runner.bytes_per_token
        except Exception as objection:
            objections.append(first_line(objection))
    name = type(model).__name__
    raise LoadError(f"{name} cannot generate step by step ({objections[-1]}); serve another model")


def _trial(runner: Runner, ids: list[int]) -> Logits:
    """The logits of `ids`, fed in chunks and then singly, behind an unrelated neighbour."""
    rows = []
    for step, (start, stop) in enumerate([(0, 3), (3, len(ids) - 1), (len(ids) - 1, len(ids))]):
        neighbour = Segment(0, step, [ids[-1 - step]], logit_rows=0)
        rows.append(runner.run([neighbour, Segment(1, start, ids[start:stop], stop - start)]))
    return np.concatenate(rows)
