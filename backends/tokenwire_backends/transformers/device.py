"""Where torch runs, in what precision, and with how much memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tokenwire_backends.errors import EngineDead, LoadError, first_line
from tokenwire_backends.loading import host

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def choose_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.replace("gpu", "cuda").partition(":")
    if name == "mps" and not torch.backends.mps.is_available():
        found = f"torch {torch.__version__} finds no Apple GPU"
        raise LoadError(f"--device mps is not there ({found}); use --device cpu")
    if name in ("cpu", "mps"):
        return torch.device(name)
    if kind != "cuda" or not (index or "0").isdigit():
        raise LoadError(f"--device {name} is not known; use cpu, cuda, cuda:N or mps")
    if int(index or 0) >= torch.cuda.device_count():
        found = f"torch {torch.__version__} finds {torch.cuda.device_count()} GPUs"
        raise LoadError(f"--device {name} is not there ({found}); use --device cpu")
    return torch.device("cuda", int(index or 0))


def set_up_cuda(device: torch.device) -> None:
    """Configure CUDA. Call this on the engine thread, before anything is allocated."""
    # The weights load into one allocation. Only with expandable segments can the parts that fusing
    # frees be given back.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    torch.cuda.set_device(device)  # Triton and CUDA graphs use the current device.
    # cuDNN's attention builds a plan for each new shape, and ours change with every step.
    torch.backends.cuda.enable_cudnn_sdp(False)


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype | str:
    if name is None:
        # Most CPUs emulate 16-bit arithmetic, slowly.
        return torch.float32 if device.type == "cpu" else "auto"
    if name != "auto" and name not in _DTYPES:
        raise LoadError(f"--dtype {name} is not known; use auto, {', '.join(_DTYPES)}")
    return _DTYPES.get(name, "auto")


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        # The memory is the host's, of which Metal may take only a part.
        allowed = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return max(0, min(allowed, host.free_memory()))
    return host.free_memory()


@contextmanager
def fatal_device_errors() -> Iterator[None]:
    """Raise `EngineDead` for a CUDA error that breaks every later call in the process.

    A fault in a kernel does that. A refused call does not, so its error passes through.
    """
    try:
        yield
    except RuntimeError as error:
        if "CUDA" in str(error) and torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                raise EngineDead(first_line(error)) from error
        raise
