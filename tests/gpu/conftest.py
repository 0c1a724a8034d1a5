"""The GPU path: on CUDA under `--gpu`, and otherwise on the CPU with Triton's interpreter."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from tests.gpu import stand_ins


def pytest_configure(config):
    if not config.option.gpu:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this variable as it is imported.


@pytest.fixture(scope="session")
def device(engines):
    return torch.device("cuda", 0) if engines.gpu else torch.device("cpu")


@pytest.fixture(scope="session")
def dtype(engines):
    return getattr(torch, engines.dtype)


@pytest.fixture(scope="session")
def triton(engines):
    pytest.importorskip("triton", reason="Triton is made for Linux alone")
    if engines.dtype == "bfloat16" and not engines.gpu:
        pytest.skip("Triton's interpreter has no bfloat16")


@pytest.fixture
def load(engines, triton):
    """Give a function that loads a model on the GPU path."""
    from tokenwire_backends import LoadOptions
    from tokenwire_backends.transformers.backend import load_model

    loaded = []

    def load(folder, **options):
        defaults = {"context_length": 128, "max_concurrent": 2, "threads": 1}
        defaults |= {"device": engines.device_of("transformers"), "dtype": engines.dtype}
        torch.compiler.reset()  # A server holds one model, and has no other's compiled layers.
        loaded.append(
            load_model(LoadOptions(model=str(folder), **defaults | options), gpu_path=True)
        )
        return loaded[-1]

    with mock.patch.dict(os.environ), nullcontext() if engines.gpu else stand_ins.quick_stand_ins():
        yield load
    for model in loaded:
        model.loop.close()
