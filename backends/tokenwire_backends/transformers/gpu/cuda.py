"""All that the GPU path asks of CUDA itself. The rest of it runs on CPU tensors too."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike

Work: TypeAlias = Callable[[], None]

# A CPU has no multiprocessors. Assuming this many keeps Triton's interpreter quick and still splits
# a lone sequence's history.
_INTERPRETED_MULTIPROCESSORS = 2


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def staged(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """Put values in pinned memory, from which a copy need not wait for the device's queue.

    torch keeps that memory from being used again until the copy is done.
    """
    tensor = torch.from_numpy(np.asarray(values))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: ArrayLike, device: torch.device) -> torch.Tensor:
    return staged(values, device).to(device, non_blocking=True)


class GraphRecorder:
    """A recorder of CUDA graphs.

    Its graphs share their memory, so none may run while another's temporaries are needed.
    """

    def __init__(self) -> None:
        self._memory: Any = torch.cuda.graph_pool_handle()

    def capture(self, work: Work) -> Work:
        """Return a function that launches the kernels of `work` again, on the same addresses."""
        work()  # Whatever is compiled, tuned or allocated once must be so before the capture.
        # Waiting for the device would abort the capture, and torch does not recover from that.
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
            work()
        return graph.replay
