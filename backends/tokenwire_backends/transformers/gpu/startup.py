"""Start a model on a GPU. Each optimization is checked first, and left out if it fails."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Job, Sampling
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner, SequenceSampler
from tokenwire_backends.runtime.runner import Runner, Sampled, Scheduled, Segment
from tokenwire_backends.runtime.sequence import Sequence
from tokenwire_backends.runtime.sizing import MOST_EXTRA_LOGIT_ROWS, GpuPolicy, Sizes
from tokenwire_backends.transformers.cache import BLOCK_SIZE
from tokenwire_backends.transformers.gpu.compiler import compile_layers
from tokenwire_backends.transformers.gpu.fusion import fuse_projections
from tokenwire_backends.transformers.gpu.model import GpuModel
from tokenwire_backends.transformers.gpu.runner import DeviceSamplingRunner
from tokenwire_backends.transformers.model import TorchModel
from tokenwire_backends.transformers.verify import Trial

# The profiling step has counted the activations, so what is left is for the graphs and for slack.
_PAGED = GpuPolicy(most_slots=256, memory_share=0.9, batch_tokens=4096)
# The other paths copy each history or run one sequence at a time, so a large batch gains little.
_PLAIN = GpuPolicy(most_slots=16)

_CHECKED_SAMPLINGS = (
    Sampling(temperature=0, repetition_penalty=1.3, logit_bias={1: 9, 2: -9}),
    Sampling(temperature=0.7, seed=1, min_p=0.01),
    Sampling(seed=2, top_k=40, top_p=0.9, frequency_penalty=0.5, presence_penalty=0.5),
    Sampling(temperature=1.5, seed=3, top_p=0.8),
)


def start_on_gpu(
    model: Any,
    served: TorchModel,
    trial: Trial,
    options: LoadOptions,
    fit_sizes: Callable[[GpuPolicy], Sizes],
    device: torch.device,
) -> Runner:
    """Apply the optimizations that pass their checks, size the KV cache, and return the runner.

    `fit_sizes` chooses the sizes from the memory that is free when it is called.
    """
    with trial.attempt("device-sampling", "sampling on the device"):
        _check_sampling(served, trial.vocab_size, device)
    make_runner = (
        HostSamplingRunner if "device-sampling" in trial.failures else DeviceSamplingRunner
    )
    if not isinstance(served, GpuModel):
        served.resize(fit_sizes(_PLAIN))
        return make_runner(served)

    # Offloaded weights come and go, so nothing may hold on to their addresses.
    resident = not options.max_memory
    if resident:
        _speed_up_layers(model, served, trial)
    _profile(served, make_runner, options.max_concurrent or _PAGED.most_slots)
    served.resize(fit_sizes(_PAGED))
    if resident:
        with trial.attempt("cuda-graphs", "CUDA graphs") as undo:
            batch_sizes = served.capture_graphs(trial.vocab_size, undo)
            trial.check(served)
            for batch_size in batch_sizes:
                trial.check_decode(served, batch_size)
    return make_runner(served)


def _speed_up_layers(model: Any, served: GpuModel, trial: Trial) -> None:
    with trial.attempt("fused-projections", "fused projections") as undo:
        step = [Segment(0, 0, [0], 1, block_table=[0])]
        fuse_projections(model, lambda: served.forward(step), undo)
        trial.check(served)
    with trial.attempt("compiled-layers", "compiled layers") as undo, served.compiling():
        compile_layers(model, undo)
        trial.check(served)


def _profile(served: GpuModel, make_runner: Callable[[GpuModel], Runner], slots: int) -> None:
    """Run the largest step. torch keeps the memory that it took, which is then no longer free."""
    rows = slots + MOST_EXTRA_LOGIT_ROWS
    batch_tokens = max(_PAGED.batch_tokens, rows)
    length = -(-batch_tokens // rows)
    served.resize(replace(served.sizes, cache_tokens=length, batch_tokens=rows * length))
    gc.collect()
    torch.cuda.empty_cache()
    sampling = Sampling(top_p=0.9)
    job = Job(prompt_ids=(0,) * length, sampling=sampling, max_tokens=1, logprobs=1)
    # The sequences share their blocks, since only the memory of the step matters.
    segment = Segment(0, 0, job.prompt_ids, 1, block_table=range(length // BLOCK_SIZE + 1))
    try:
        make_runner(served).run([Scheduled(Sequence.of(job), segment) for _ in range(rows)])
    except torch.OutOfMemoryError as error:
        hint = "lower --max-concurrent, or set --max-memory"
        raise LoadError(f"a full step does not fit beside the weights; {hint}") from error


@torch.inference_mode()
def _check_sampling(served: TorchModel, vocab_size: int, device: torch.device) -> None:
    """Compare the device's tokens and logprobs with the host's, on the same random logits."""
    shape = (len(_CHECKED_SAMPLINGS), vocab_size)
    logits = np.random.default_rng(0).standard_normal(shape, np.float32) * 3
    batch = []
    for sampling, row in zip(_CHECKED_SAMPLINGS, logits, strict=True):
        # The penalties and the ban fall on the likeliest tokens, where they change the result.
        banned, *likely = np.argsort(-row)[:4].tolist()
        job = Job(
            prompt_ids=(likely[0],),
            resumed_ids=tuple(likely[1:]),
            banned_ids=frozenset({banned}),
            sampling=sampling,
            max_tokens=9,
            logprobs=3,
        )
        batch.append(Scheduled(Sequence.of(job), Segment(0, 0, [0], 1)))
    results = DeviceSamplingRunner(served).sample(torch.tensor(logits, device=device), batch)
    for scheduled, row, actual in zip(batch, logits, results, strict=True):
        expected = SequenceSampler(scheduled.sequence).sample(row[None])
        if not (isinstance(actual, Sampled) and _agree(actual, expected)):
            raise ValueError("its tokens or logprobs differ from the host's")


def _agree(actual: Sampled, expected: Sampled) -> bool:
    [ours], [hosts] = actual.logprobs, expected.logprobs
    same_ids = (actual.token_ids, ours.best_ids) == (expected.token_ids, hosts.best_ids)
    return same_ids and np.allclose(ours.best_logprobs, hosts.best_logprobs, atol=1e-3)
