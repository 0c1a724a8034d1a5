"""Where the tools keep things, and the pinned versions that they install."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONSTRAINTS = ROOT / "constraints.txt"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenwire"


def pinned(package: str, pins: Path = CONSTRAINTS) -> str:
    for line in pins.read_text().splitlines():
        name, _, version = line.partition("==")
        if name == package:
            return version
    raise KeyError(f"{package} is not in {pins.name}")


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def run_quietly(*command: str | Path, cwd: Path | None = None) -> None:
    """Run a command, and show its output only if it fails."""
    result = subprocess.run(
        command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    if result.returncode:
        sys.exit(f"{result.stdout[-6000:]}\nerror: this failed: {' '.join(map(str, command))}")


def works(*command: str | Path) -> bool:
    try:
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    except OSError:
        return False


def has_nvidia_gpu() -> bool:
    return works("nvidia-smi", "--list-gpus")


def side_environment(
    name: str, *requirements: str, minutes: int = 1, python: str = sys.executable
) -> Path:
    """Return the `bin` folder of a cached environment, for tools that cannot share the main one."""
    folder = CACHE / "environments" / name
    stamp = folder / "requirements.txt"
    wanted = "\n".join(requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        say(f"Making an environment for {name} (about {minutes} min, once)")
        run_quietly(python, "-m", "venv", "--clear", folder)
        run_quietly(folder / "bin/pip", "install", "--no-compile", *requirements)
        stamp.write_text(wanted)
    return folder / "bin"
