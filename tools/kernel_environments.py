"""Run a Python on which the CPU's kernels must also work: `NAME ARGUMENTS...`."""

import os
import platform
import shlex
import shutil
import sys
from pathlib import Path

from tools.engine_environments import borrowing_python
from tools.programs import conda_create, require
from tools.workspace import CACHE, ROOT, pinned, run_quietly, say, side_environment

_ARM_PYTHON = "3.11"
_ARM_SYSTEM = (f"python={_ARM_PYTHON}.15", "sysroot_linux-aarch64=2.28", "libstdcxx=16.2.0")
_ARM_TORCH = "torch==2.10.0"  # Later wheels for Arm bring CUDA.
_ARM_PACKAGES = (
    *("llvmlite", "numba", "numpy", "psutil"),
    *("filelock", "fsspec", "jinja2", "markupsafe", "mpmath", "networkx", "sympy"),
    *("iniconfig", "packaging", "pluggy", "pygments", "pytest", "pytest-timeout"),
    "typing-extensions",
)
# With `-0`, `sys.executable` is this script, so child processes are emulated too. LLVM takes the
# CPU from /proc/cpuinfo, which still describes the host, so the variables name the emulated one.
_ARM_SCRIPT = """#!/bin/sh
export TOKENWIRE_ISA="${{TOKENWIRE_ISA:-neon-dotprod}}"
export NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES=+neon,+dotprod
exec qemu-aarch64 -cpu neoverse-n1 -L {folder}/aarch64-conda-linux-gnu/sysroot -0 "$0" \\
    -E LD_LIBRARY_PATH={folder}/lib {folder}/bin/python "$@"
"""


def arm_python() -> Path:
    """Return a script that runs an arm64 Python under qemu-user, with no binfmt_misc."""
    require({"qemu-aarch64": "qemu-user"})
    folder = CACHE / "environments/arm"
    wheels = (_ARM_TORCH, *(f"{name}=={pinned(name)}" for name in _ARM_PACKAGES))
    stamp, wanted = folder / "requirements.txt", "\n".join((*_ARM_SYSTEM, *wheels))
    if not stamp.exists() or stamp.read_text() != wanted:
        if not shutil.which("micromamba"):
            sys.exit("error: this needs micromamba")
        say("Making an environment for Arm (about 2 min, once)")
        shutil.rmtree(folder, ignore_errors=True)
        conda_create(folder, "--platform=linux-aarch64", "--no-pyc", *_ARM_SYSTEM)
        run_quietly(
            *(sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"),
            *("--platform=manylinux_2_28_aarch64", f"--python-version={_ARM_PYTHON}"),
            *("--upgrade", f"--target={folder}/lib/python{_ARM_PYTHON}/site-packages", *wheels),
        )
        stamp.write_text(wanted)
    script = folder / "bin/emulated-python"
    script.write_text(_ARM_SCRIPT.format(folder=shlex.quote(str(folder))))
    script.chmod(0o755)
    return script


def oldest_numba_python() -> Path:
    """Return an interpreter with the Numba that vLLM pins, and the main environment's torch."""
    vllm = ROOT / "tools/pins/vllm.txt"
    pins = (f"{name}=={pinned(name, vllm)}" for name in ("llvmlite", "numba"))
    return borrowing_python(side_environment("oldest-numba", "--no-deps", *pins))


if __name__ == "__main__":
    environment, *arguments = sys.argv[1:]
    if environment == "arm" and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        say("Nothing to do: Arm is emulated only on x86-64 Linux; on Arm, `make test` covers it")
        sys.exit()
    python = {"arm": arm_python, "oldest-numba": oldest_numba_python}[environment]()
    os.execve(
        python, [str(python), *arguments], os.environ | {"PYTHONPATH": str(ROOT / "backends")}
    )
