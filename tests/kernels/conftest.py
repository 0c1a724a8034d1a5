"""The CPU's kernels, on the instruction set that `TOKENWIRE_ISA` names or on this CPU's best."""

import pytest
import torch

from tokenwire_backends.loading import host
from tokenwire_backends.transformers.cpu.compiler.isa import ISA
from tokenwire_backends.transformers.cpu.compiler.jit import COMPILER


@pytest.fixture(autouse=True)
def _seeded_and_cached():
    torch.manual_seed(0)
    COMPILER.cache = host.private_folder(host.compile_cache(None))


def pytest_report_header():
    return f"instruction set: {ISA.name}"
