"""Choosing a device and loading onto it, as far as a machine without one can check."""

from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from tokenwire_backends import EngineDead, LoadError, LoadOptions
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.transformers import device
from tokenwire_backends.transformers.backend import load_model
from tokenwire_backends.transformers.loading.placement import placement_arguments
from tokenwire_backends.transformers.loading.weights import load_weights

GIB = 2**30


@pytest.fixture
def apple_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this machine has an Apple GPU")
def test_mps_is_refused_where_there_is_none():
    with pytest.raises(LoadError, match=r"--device mps is not there .*finds no Apple GPU"):
        device.choose_device("mps")


@pytest.mark.usefixtures("apple_gpu")
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"quantize": "int8"}, "--quantize int8 is for a CPU, and the model is on mps"),
        ({"kv_dtype": "int8"}, "--kv-dtype int8 is for a CPU, and the model is on mps"),
        ({"max_memory": {"": "1GB"}}, "--max-memory does not work on mps"),
    ],
)
def test_what_mps_cannot_do_is_refused(tiny_model, options, complaint):
    with pytest.raises(LoadError, match=complaint):
        load_model(LoadOptions(model=str(tiny_model()), device="mps", **options))


@pytest.mark.parametrize(("host_free", "free"), [(30, 14), (5, 5)])
def test_mps_has_the_lesser_of_metals_memory_and_the_hosts(monkeypatch, host_free, free):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 24 * GIB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 10 * GIB)
    monkeypatch.setattr(device.host, "free_memory", lambda: host_free * GIB)
    assert device.free_memory(torch.device("mps")) == free * GIB


@pytest.mark.parametrize("name", ["cuda:1", "mps"])
def test_weights_go_straight_to_the_device_or_say_that_they_do_not_fit(tiny_model, name):
    options, target = LoadOptions(model=str(tiny_model())), torch.device(name)
    full = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 14 GiB")
    with (
        mock.patch.object(AutoModelForCausalLM, "from_pretrained", side_effect=full) as loader,
        pytest.raises(LoadError, match=r"Tried to allocate 14 GiB\); free the device's memory"),
    ):
        load_weights(Checkpoint(options), options, "auto", **placement_arguments(options, target))
    assert loader.call_args.kwargs["device_map"] == {"": target}


@pytest.mark.parametrize(
    ("message", "poisoned", "raised"),
    [
        ("CUDA error: an illegal memory access was encountered", True, EngineDead),
        ("Triton Error [CUDA]: an illegal memory access was encountered", True, EngineDead),
        ("CUDA out of memory", False, RuntimeError),
        ("called a synchronizing CUDA operation", False, RuntimeError),
    ],
)
def test_only_an_error_that_poisons_the_device_is_fatal(monkeypatch, message, poisoned, raised):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    synchronize = mock.Mock(side_effect=RuntimeError(message) if poisoned else None)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with pytest.raises(raised), device.fatal_device_errors():
        raise RuntimeError(message)
