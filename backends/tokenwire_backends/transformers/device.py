"""Where torch runs, in what precision, and with how much memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tokenwire_backends.errors import EngineDead, LoadError, first_line
from tokenwire_backends.loading import host

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def choose_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.replace("gpu", "cuda").partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdigit():
        raise LoadError(f"--device {name} is not known; use cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        found = f"torch {torch.__version__} finds {torch.cuda.device_count()} GPUs"
        raise LoadError(f"--device {name} is not there ({found}); use --device cpu")
    return torch.device("cuda", int(index or 0))


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype | str:
    if name is None:
        # Most CPUs emulate 16-bit arithmetic, slowly.
        return torch.float32 if device.type == "cpu" else "auto"
    if name != "auto" and name not in _DTYPES:
        raise LoadError(f"--dtype {name} is not known; use auto, {', '.join(_DTYPES)}")
    return _DTYPES.get(name, "auto")


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host.free_memory()


@contextmanager
def fatal_device_errors() -> Iterator[None]:
    """A CUDA error other than a failed allocation poisons every later call in the process."""
    try:
        yield
    except RuntimeError as error:
        if "CUDA error" in str(error):
            raise EngineDead(first_line(error)) from error
        raise
