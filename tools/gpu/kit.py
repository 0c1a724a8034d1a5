"""Bundle the GPU tests and benchmarks for an x86-64 Linux host with no network.

The host brings torch, Triton, transformers, pytest and the rest of `tools/pins/gpu-host.txt`.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from tools.workspace import ROOT, pinned, run_quietly, say

PYTHON = "3.12"
MAX_BYTES = 40 * 2**20
MARKER = "tokenwire-kit.json"

# A host has its own grpcio and protobuf, but they may be older than our stubs need.
_WHEELS = (
    *("grpcio", "grpcio-health-checking", "grpcio-reflection", "grpcio-status"),
    *("protobuf", "googleapis-common-protos", "llguidance", "gguf", "pytest-timeout"),
    *("opentelemetry-api", "opentelemetry-sdk", "opentelemetry-semantic-conventions"),
    *("jsonschema", "jsonschema-rs", "jsonschema-specifications", "referencing", "rpds-py"),
    *("msgspec", "starlette", "uvicorn"),
)
_FOLDERS = ("benchmarks", "tests", "tools")
# The tests train their tokenizers on the licence, and read the table of capabilities.
_FILES = ("examples/flexgen_opt.py", "LICENSE", "docs/engines.md", "pyproject.toml")
# pip matches a platform's tag exactly, so each glibc up to Ubuntu 22.04's is named.
_PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36)))


def build(folder: Path, python: str) -> None:
    """Make a kit in `folder`, which may be absent, empty or an earlier kit."""
    if folder.exists() and not _is_replaceable(folder):
        sys.exit(f"error: {folder} is neither empty nor a kit; set KIT to another folder")
    say(f"Making a kit for Python {python} (under a minute)")
    with tempfile.TemporaryDirectory() as scratch:
        staged = Path(scratch, "kit")
        _copy_sources(staged)
        _collect_wheels(staged / "wheels", python)
        (staged / MARKER).write_text(json.dumps({"python": python}))
        size = sum(path.stat().st_size for path in staged.rglob("*") if path.is_file())
        if size > MAX_BYTES:
            sys.exit(f"error: the kit has {size / 2**20:.1f} MiB; the limit is {MAX_BYTES >> 20}")
        if folder.exists():
            shutil.rmtree(folder)
        shutil.move(staged, folder)
    say(f"{folder} has {size / 2**20:.1f} MiB. On the host: python3 {folder.name}/run.py --help")


def _is_replaceable(folder: Path) -> bool:
    return folder.is_dir() and ((folder / MARKER).is_file() or not any(folder.iterdir()))


def _copy_sources(kit: Path) -> None:
    for name in _FOLDERS:
        shutil.copytree(ROOT / name, kit / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in _FILES:
        (kit / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, kit / name)
    shutil.copy(ROOT / "tools/gpu/run.py", kit)


def _collect_wheels(wheels: Path, python: str) -> None:
    pins = [f"{name}=={pinned(name)}" for name in _WHEELS]
    pins.append(f"exllamav2=={pinned('exllamav2', ROOT / 'tools/pins/exllamav2.txt')}")
    pip = (sys.executable, "-m", "pip")
    run_quietly(*pip, "wheel", "--no-deps", "--wheel-dir", wheels, ROOT)
    run_quietly(
        *(*pip, "download", "--no-deps", "--only-binary=:all:", "--dest", wheels),
        *(f"--python-version={python}", *(f"--platform={tag}_x86_64" for tag in _PLATFORMS)),
        *pins,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default=PYTHON, help="the version of the host's Python")
    options = parser.parse_args()
    build(options.folder.resolve(), options.python)
