"""Build a kit and run it on this machine's CPU, in an environment like a GPU host's.

`tools/pins/gpu-host.txt` holds only packages that such a host has, so a wheel that the kit lacks
shows as a failed import. Its grpcio and protobuf are older than our stubs need, on purpose. Its
NumPy is older than such a host's, because the interpreter of Triton 3.6 fails on 2.5.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.gpu import kit
from tools.workspace import ROOT, pinned, side_environment, works


def host_python(base: str) -> Path:
    pins = (ROOT / "tools/pins/gpu-host.txt").read_text().split()
    # Only the CPU's kernels need these, so a GPU host may lack them and a kit leaves them out.
    pins += [f"{name}=={pinned(name)}" for name in ("llvmlite", "numba")]
    return side_environment("gpu-host", "--no-deps", *pins, minutes=3, python=base) / "python"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=f"python{kit.PYTHON}", help="makes the environment")
    options, parts = parser.parse_known_args()
    if not works(
        options.python, "-c", f"import sys; assert sys.version.startswith('{kit.PYTHON}')"
    ):
        sys.exit(f"error: this needs Python {kit.PYTHON}; install it or set HOST_PYTHON")
    python = host_python(options.python)
    # The kit runs outside the checkout, so that a file that it lacks shows too.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "kit")
        kit.build(folder, kit.PYTHON)
        return subprocess.call([python, folder / "run.py", "--cpu", *parts], cwd=scratch)


if __name__ == "__main__":
    sys.exit(main())
