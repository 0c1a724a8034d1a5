"""Which engines a test run covers, and how each one's server is started."""

import re
import sys
from importlib.util import find_spec

import pytest
import torch

from tests.support.servers import TOKENWIRE, ServerProcess
from tools.engine_environments import VLLM_VARIABLES, engine_python
from tools.workspace import ROOT

# A GPU run takes the engines in this order. Each maps to the package that it needs.
_PACKAGES = {
    "exllamav2": "exllamav2",
    "transformers": "transformers",
    "llama-cpp": "llama_cpp",
    "vllm": "vllm",
    "gguf": "gguf",  # This is the transformers backend on a GGUF file, which needs a CPU.
}
ON_GGUF = ("llama-cpp", "gguf")
# For each dtype, a token may fall this far below the best logit of plain transformers in float32.
# On the tiny Llama, bfloat16's rounding costs up to 0.3, and a wrong history typically 5.
TOLERANCES = {"float32": 0.0, "float16": 0.2, "bfloat16": 0.5}
# A GPU's float32 products are not all exact.
_GPU_TOLERANCE = 0.1


class Engines:
    def __init__(self, names, *, gpu, gpu_path, plain, dtype):
        if gpu and not torch.cuda.is_available():
            raise pytest.UsageError(f"torch {torch.__version__} finds no GPU")
        installed = [
            name for name, package in _PACKAGES.items() if find_spec(package) and name != "gguf"
        ]
        self.names = (
            names.split(",") if names else installed if gpu else ["llama-cpp", "transformers"]
        )
        self.gpu, self.gpu_path = gpu, gpu_path
        self.dtype = dtype
        self.flags = ("--no-prefix-cache", "--no-speculation") if plain else ()
        rounding = max(TOLERANCES[self.dtype_of(name)] for name in self.names)
        self.tolerance = max(rounding, _GPU_TOLERANCE) if gpu else rounding

    def require(self, backend):
        """Skip the calling test unless the engine is installed and part of this run."""
        if not find_spec(_PACKAGES[backend]):
            pytest.skip(f"{_PACKAGES[backend]} is not installed")
        if backend not in self.names:
            pytest.skip(f"--backends leaves out {backend}")

    def dtype_of(self, backend):
        """Return the run's type, or the one that the engine must use in its place."""
        if backend == "exllamav2":
            return "float16"
        if backend in ON_GGUF:
            return "float32"  # The tests' GGUF files hold nothing else.
        if backend == "vllm" and self.gpu and self.dtype == "float32":
            return "bfloat16"  # Its LoRA kernels assert 16 bits.
        return self.dtype

    def device_of(self, backend):
        if not self.gpu:
            return "cpu"
        return "gpu" if backend == "llama-cpp" else "cuda"

    def serve(self, backend, model, *options):
        command, env = TOKENWIRE, {}
        options = ("--backend", backend_name(backend), *self.flags, *options)
        if backend in ("transformers", "vllm"):
            options += ("--dtype", self.dtype_of(backend))
        if backend in ("transformers", "llama-cpp"):
            options += ("--device", self.device_of(backend))
            if backend == "transformers" and self.gpu_path and not self.gpu:
                command = (sys.executable, "-m", "tests.gpu.stand_ins")
        elif backend == "vllm":
            env = VLLM_VARIABLES
            options += ("--engine-arg", "enforce_eager=true")
            options += ("--engine-arg", "gpu_memory_utilization=0.2")
            command = command if self.gpu else (engine_python("vllm"), "-m", "tokenwire")
        elif backend == "exllamav2" and not self.gpu:
            command = (sys.executable, "-m", "tests.support.exllamav2_on_cpu")
        return ServerProcess(model, *options, command=command, env=env, cwd=ROOT)


def backend_name(engine):
    return "transformers" if engine == "gguf" else engine


def documented_capabilities(backend):
    """Return the backend's column of the table in the manual."""
    page = (ROOT / "docs/engines.md").read_text()
    table = page[page.index("| capability |") :].partition("\n\n")[0]
    header, _, *rows = ([cell.strip() for cell in row.split("|")] for row in table.splitlines())
    column = header.index("transformers, on GGUF" if backend == "gguf" else backend)
    return {name for row in rows if row[column] == "yes" for name in re.findall(r"`(\w+)`", row[1])}
