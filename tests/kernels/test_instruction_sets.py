"""What must hold from one instruction set to another. `make test-kernels` runs this on each."""

import os
import platform
import re
import shutil
import subprocess
import sys

import pytest

from tests.kernels.cases import digest
from tokenwire_backends.transformers.cpu.compiler import isa

ABSENT = [
    each.name for each in isa.INSTRUCTION_SETS if "avx" in each.name and each not in isa.supported()
]
ON_THE_HOST = pytest.mark.skipif(
    platform.machine() != "x86_64" or "TOKENWIRE_ISA" in os.environ,
    reason="the run on an x86 host's best instruction set checks this",
)
# This compiles the product of one format into a folder, and does not run it.
COMPILE = """
import pathlib, sys, numpy
from tokenwire_backends.transformers.cpu.compiler.jit import COMPILER, stage
from tokenwire_backends.transformers.cpu.kernels import formats, linear
COMPILER.cache = pathlib.Path(sys.argv[2])
floats, tiles = numpy.zeros((1, 1), "float32"), numpy.zeros(1, "int8")
layer = dict(tiles=tiles, bias=floats, output=floats, out_features=1)
product = dict(format=formats.FORMATS[sys.argv[1]], prepared=floats, in_features=1, panels=1)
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


@ON_THE_HOST
@pytest.mark.parametrize("name", ABSENT)
def test_an_instruction_set_that_this_cpu_lacks_compiles_and_is_refused(name, tmp_path):
    result = run(name, "-c", COMPILE + "import tests.kernels.cases", "int8", tmp_path)
    assert int(result.stdout)
    assert f"this CPU cannot run TOKENWIRE_ISA={name}; use one of " in result.stderr


@ON_THE_HOST
@pytest.mark.skipif(not shutil.which("objdump"), reason="objdump is not installed")
@pytest.mark.parametrize("name", ["avx512-vnni", "avx2"])
@pytest.mark.parametrize("format", ["bfloat16", "int8", "Q4_K"])
def test_a_product_keeps_its_sums_in_registers(name, format, tmp_path):
    assert int(run(name, "-c", COMPILE, format, tmp_path).stdout)
    [entry] = tmp_path.glob("*.code")
    entry.write_bytes(entry.read_bytes()[32:])  # An object file follows the digest.
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", entry], text=True)
    loops = [body for body in innermost_loops(listing) if "prefetch" in body]
    assert loops
    assert not [body for body in loops if re.search(r"mm.*\(%rsp\)|\(%rsp\).*mm", body)]


def innermost_loops(listing):
    """Yield each run of instructions whose only jump goes back to its start."""
    block = {}
    for address, instruction in re.findall(r"^ +(\w+):\t(.*)", listing, re.MULTILINE):
        block[address] = instruction
        if jump := re.match(r"j\w+ +(\w+)", instruction):
            if jump[1] in block:
                yield "\n".join(list(block.values())[list(block).index(jump[1]) :])
            block = {}
