"""Run parts of the GPU tests and benchmarks with this Python, and sum them up.

`make test-gpu` and a kit's `run.py` both come here. Arguments after `--` go to pytest.
"""

import argparse
import os
import site
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tools.workspace import CACHE, ROOT, say

# A rented GPU often allows ten minutes a command, so a part is interrupted in time to report.
_LIMIT_SECONDS = 540
_TIMED_OUT = 124  # `timeout` exits with this status.
_CORES = os.cpu_count() or 1
_ENGINE_TESTS = ("tests/models/test_architectures.py", "tests/engines/test_runners.py")


@dataclass(frozen=True)
class Part:
    module: str  # The module is run with `python -m`.
    arguments: Sequence[str]
    needs: str = "transformers"


def _tests(backend: str, dtype: str, *paths: str, needs: str = "transformers") -> Part:
    arguments = (f"--backends={backend}", f"--dtype={dtype}", "tests/contract", *paths)
    return Part("pytest", arguments, needs)


TESTS = {
    "float32": _tests("transformers", "float32", *_ENGINE_TESTS, "tests/gpu"),
    "bfloat16": _tests("transformers", "bfloat16", *_ENGINE_TESTS, "tests/gpu"),
    "exllamav2": _tests(
        "exllamav2", "float16", "tests/engines/test_exllamav2.py", needs="exllamav2"
    ),
    "llama-cpp": _tests("llama-cpp", "float32", *_ENGINE_TESTS, needs="llama_cpp"),
    "vllm": _tests("vllm", "bfloat16", needs="vllm"),
    "flexgen": Part("pytest", ["tests/engines/test_flexgen.py"], needs="flexgen"),
}
PARTS = TESTS | {
    "bench": Part("benchmarks.gpu", ["transformers"]),
    "bench-compiled": Part("benchmarks.gpu", ["transformers-compiled"]),
    "bench-vllm": Part("benchmarks.gpu", ["vllm"], needs="vllm"),
}


def main(arguments: Sequence[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all the tests)"
    )
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU or a time limit")
    options = parser.parse_intermixed_args(arguments[:split])
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"{unknown[0]} is not a part; use {', '.join(PARTS)}")

    summary, failed = [], False
    for name in options.parts or TESTS:
        say(name)
        start = time.monotonic()
        if find_spec(PARTS[name].needs):
            verdict, detail = _run_part(PARTS[name], arguments[split + 1 :], cpu=options.cpu)
        else:
            verdict = "FAILED" if options.parts else "skipped"
            detail = f"{PARTS[name].needs} is not installed"
        failed |= verdict.isupper()
        summary.append(f"{name:<15}{verdict:<10}{time.monotonic() - start:>4.0f} s  {detail}")
    print(f"\nSummary{' of a rehearsal on a CPU' if options.cpu else ''}", *summary, sep="\n")
    return int(failed)


def _run_part(part: Part, pytest_arguments: Sequence[str], *, cpu: bool) -> tuple[str, str]:
    """Return the verdict, in capitals if it is bad, and the last line of the output."""
    environment = os.environ | _variables(part, cpu=cpu)
    commands = [["-m", part.module, *part.arguments]]
    if part.module == "pytest":
        commands[0] += [*_pytest_options(cpu=cpu), *pytest_arguments]
    elif cpu:
        commands[0].append("--cpu")
    if part.needs == "exllamav2":
        # The first import compiles its extension, which the workers must not race to do.
        commands.insert(0, ["-c", "import exllamav2"])

    deadline = time.monotonic() + _LIMIT_SECONDS
    for command in commands:
        seconds = 0 if cpu else max(1, round(deadline - time.monotonic()))
        status, last_line = _run(command, environment, seconds)
        if status:
            return "TIMED OUT" if status == _TIMED_OUT else "FAILED", last_line
    return "passed", last_line


def _pytest_options(*, cpu: bool) -> list[str]:
    options = ["--tiny" if cpu else "--gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    options.append(f"--timeout={_LIMIT_SECONDS}")
    # Most of the time goes to compiling models, which workers do side by side.
    if (workers := min(_CORES // 2, 8)) > 1 and find_spec("xdist"):
        options += [f"--numprocesses={workers}", "--dist=loadgroup"]
    return options


def _variables(part: Part, *, cpu: bool) -> dict[str, str]:
    variables = {
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        # Many processes import torch. They share its bytecode, outside the host's environment.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(CACHE / "bytecode"),
        # ninja is beside the interpreter, in an environment that need not be activated.
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    if part.module == "pytest":
        # Each worker would otherwise start a thread and a compiler process for each core.
        variables |= {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if cpu:
        variables["TRITON_INTERPRET"] = "1"  # Triton may be imported before its tests can set it.
    if part.needs == "exllamav2":
        # A slim toolkit lacks the headers of cuBLAS and cuSPARSE, and torch's wheels have them.
        headers = [
            str(path)
            for packages in site.getsitepackages()
            for path in Path(packages).glob("nvidia/*/include")
        ]
        headers += filter(None, [os.getenv("CPLUS_INCLUDE_PATH")])
        variables["CPLUS_INCLUDE_PATH"] = os.pathsep.join(headers)
        if cpu:
            variables["TORCH_CUDA_ARCH_LIST"] = "9.0"
        if not find_spec("flash_attn"):
            # The CPU stand-in then runs unpaged too, as the real kernels must.
            variables["EXLLAMA_NO_FLASH_ATTN"] = "1"
    return variables


def _run(arguments: Sequence[str], environment: Mapping[str, str], seconds: int) -> tuple[int, str]:
    """Run Python and echo its output. `timeout` signals its servers too; 0 seconds is no limit."""
    limit = ["timeout", "--signal=INT", "--kill-after=20", str(seconds)]
    last_line = ""
    with subprocess.Popen(
        [*limit, sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                print(line, end="", flush=True)
                last_line = line.strip() or last_line
            return process.wait(), last_line
        finally:
            process.terminate()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
