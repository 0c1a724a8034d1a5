"""The memory-bandwidth limit: the time that a decode step needs to read the weights and the KV."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.gpu.workload import Workload

# Each buffer is far larger than the caches, and on a GPU its read far outlasts a kernel launch.
_BUFFER_BYTES = {"cuda": 2**32, "cpu": 2**27}
_REPEATS = 10


@dataclass(frozen=True)
class StepBytes:
    weights: int
    kv_per_token: int


@dataclass(frozen=True)
class Device:
    name: str
    bytes_per_second: float


def step_seconds(workload: Workload, reads: StepBytes, device: Device, streams: int) -> float:
    """Return the least time of a step at the mean length of the streams. Prefill is left out."""
    length = workload.prompt_tokens + workload.output_tokens / 2
    return (reads.weights + streams * length * reads.kv_per_token) / device.bytes_per_second


def measure_device(kind: str) -> Device:
    """Time a read and a copy, and take the higher rate, which gives the stricter limit."""
    backend = torch.get_device_module(kind)
    source = torch.rand(_BUFFER_BYTES[kind] // 4, device=kind)
    target = torch.empty_like(source)

    def seconds(operation: Callable[[], object]) -> float:
        backend.synchronize()
        start = time.perf_counter()
        operation()
        backend.synchronize()
        return time.perf_counter() - start

    read = min(seconds(source.sum) for _ in range(_REPEATS))
    copy = min(seconds(lambda: target.copy_(source)) for _ in range(_REPEATS))
    name = torch.cuda.get_device_name() if kind == "cuda" else "a CPU"
    return Device(name, source.nbytes / min(read, copy / 2))
