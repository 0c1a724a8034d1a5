"""What must hold from one instruction set to another. `make test-kernels` runs this on each."""

import os
import platform
import subprocess
import sys

import pytest

from tests.kernels.cases import digest
from tokenwire_backends.transformers.cpu.compiler import isa

ABSENT = [
    each.name for each in isa.INSTRUCTION_SETS if "avx" in each.name and each not in isa.supported()
]
# This compiles the one kernel that has instructions of its own, and does not run it.
COMPILE = """
import torch
from tokenwire_backends.transformers.cpu.compiler.jit import stage
from tokenwire_backends.transformers.cpu.kernels import formats, linear
floats, tiles = torch.zeros(1, 1), torch.zeros(1, dtype=torch.int8)
layer = dict(tiles=tiles, bias=floats, output=floats, out_features=1)
product = dict(format=formats.Int8Format(), prepared=floats, groups=1, panels=1)
print(stage(linear.multiply, projections=[layer], **product).entry)
"""


def run(name, *arguments):
    variables = os.environ | {"TOKENWIRE_ISA": name}
    return subprocess.run(
        [sys.executable, *arguments], env=variables, capture_output=True, text=True
    )


def test_the_bits_are_those_of_the_hosts_best_instruction_set():
    if "HOST_BITS" not in os.environ:
        pytest.skip("there is nothing to compare with; run `make test-kernels`")
    if not isa.IS_MODERN:
        pytest.skip("without fused multiply-add, sums round otherwise")
    assert digest() == os.environ["HOST_BITS"]


@pytest.mark.skipif(
    platform.machine() != "x86_64" or "TOKENWIRE_ISA" in os.environ,
    reason="the host's own run checks this",
)
@pytest.mark.parametrize("name", ABSENT)
def test_an_instruction_set_that_this_cpu_lacks_compiles_and_is_refused(name):
    result = run(name, "-c", COMPILE + "import tests.kernels.cases")
    assert int(result.stdout)
    assert f"this CPU cannot run TOKENWIRE_ISA={name}; use one of " in result.stderr
