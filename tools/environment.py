"""Make `.venv` hold Tokenwire and the given engines, at the pinned versions.

Runs on a bare Python, so it uses the standard library alone.
"""

import argparse
import hashlib
import json
import os
import shutil
import sys
import tomllib
from importlib.util import find_spec

from tools.workspace import CONSTRAINTS, ROOT, has_nvidia_gpu, pinned, run_quietly, say, works

ENVIRONMENT = ROOT / ".venv"
_PYTHON = ENVIRONMENT / "bin/python"
_STAMP = ENVIRONMENT / "installed.json"
_PIP_INSTALL = (_PYTHON, "-m", "pip", "install", "--constraint", CONSTRAINTS)
_PROJECT = ROOT / "pyproject.toml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["transformers", "llama-cpp", "dev"])
    pins = hashlib.sha256(CONSTRAINTS.read_bytes() + _PROJECT.read_bytes()).hexdigest()
    installed = json.loads(_STAMP.read_text()) if _STAMP.exists() else {}
    missing = [part for part in parser.parse_args().parts if installed.get(part) != pins]

    _check_prerequisites(missing)
    if missing and not (ENVIRONMENT / "bin/pip").exists():
        say("Making the environment .venv")
        run_quietly(sys.executable, "-m", "venv", "--clear", ENVIRONMENT)
    for part in missing:
        _INSTALLERS[part]()
        installed[part] = pins
        _STAMP.write_text(json.dumps(installed))


def _check_prerequisites(parts: list[str]) -> None:
    """Check everything before any slow step, so that one trip to the package manager will do."""
    lacking = []
    if parts and not find_spec("ensurepip"):
        lacking.append("Python's venv module (Debian: apt install python3-venv)")
    if "llama-cpp" in parts and not works(os.environ.get("CXX", "c++"), "--version"):
        lacking.append("a C++ compiler (Debian: apt install g++; macOS: xcode-select --install)")
    if "dev" in parts and not shutil.which("git"):
        lacking.append("git")
    if lacking:
        sys.exit(f"error: this needs {', and '.join(lacking)}")


def _install_transformers() -> None:
    if sys.platform == "linux" and not has_nvidia_gpu():
        _install_cpu_torch()
    say("Installing transformers (a minute; up to 10 if torch comes with CUDA)")
    run_quietly(*_PIP_INSTALL, "--editable", f"{ROOT}[transformers]")


def _install_cpu_torch() -> None:
    """Install torch's CPU build, which uv can find. Linux's default brings gigabytes of CUDA."""
    say("Installing torch for the CPU (about a minute)")
    torch = f"torch=={pinned('torch')}"
    uv = (_PYTHON, "-m", "uv", "pip", "install", "--python", _PYTHON, "--torch-backend", "cpu")
    if works(*_PIP_INSTALL, f"{torch}+cpu") or (works(*_PIP_INSTALL, "uv") and works(*uv, torch)):
        return
    say("The CPU build is out of reach; the default build will do")


def _install_llama_cpp() -> None:
    if has_nvidia_gpu() and shutil.which("nvcc"):
        os.environ.setdefault("CMAKE_ARGS", "-DGGML_CUDA=ON")
    say("Installing llama.cpp (it compiles for about 8 minutes on 2 cores, once)")
    run_quietly(*_PIP_INSTALL, "--editable", f"{ROOT}[llama-cpp]")


def _install_dev() -> None:
    say("Installing the test and lint tools (under a minute)")
    run_quietly(*_PIP_INSTALL, *tomllib.loads(_PROJECT.read_text())["dependency-groups"]["dev"])


_INSTALLERS = {
    "transformers": _install_transformers,
    "llama-cpp": _install_llama_cpp,
    "dev": _install_dev,
}

if __name__ == "__main__":
    main()
