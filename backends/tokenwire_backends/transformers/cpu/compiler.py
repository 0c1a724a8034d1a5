"""Compile C++ for this CPU into a library, and keep the result on disk."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tokenwire_backends.loading.host import compile_cache

log = logging.getLogger(__name__)

KERNELS = Path(__file__).with_name("kernels")

_FLAGS = (
    *("-std=c++17", "-O3", "-fopenmp", "-fPIC", "-fvisibility=hidden"),
    # These let loops vectorize without reordering any sum, and keep NaNs and infinities.
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"),
    *(["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []),
)


class CompileError(Exception):
    """The kernels cannot be compiled or used. The message is one line that names the cause."""


class Compiler:
    """A C++ compiler, set by `CXX` and `TOKENWIRE_CXXFLAGS`, which may target another CPU.

    Plain `CXXFLAGS` is ignored, since environments such as conda's set it for the oldest CPUs.
    """

    def __init__(self, cache: str | None) -> None:
        self._cache = compile_cache(cache)
        command = shlex.split(os.environ.get("CXX") or "c++")
        flags = shlex.split(os.environ.get("TOKENWIRE_CXXFLAGS", ""))
        if not any(flag.startswith(("-march=", "-mcpu=")) for flag in flags):
            flags.append("-march=native")
        self._command = [*command, *_FLAGS, *flags]
        # The macros name the compiler's version and each instruction set that it may use, so
        # machines with different CPUs can share a cache.
        macros = sorted(self._run("", "-E", "-dM").splitlines())
        if sys.platform == "darwin" and "#define __clang__ 1" in macros:
            raise CompileError("clang's OpenMP library would abort beside torch's; set CXX to GCC")
        headers = [path.read_text() for path in sorted(KERNELS.glob("*.h"))]
        self._key = repr((self._command, macros, headers))

    def load(self, source: str) -> ctypes.CDLL:
        path = self._cache / f"{hashlib.sha256((self._key + source).encode()).hexdigest()[:32]}.so"
        with suppress(OSError):  # The library may be missing or damaged.
            return ctypes.CDLL(str(path))
        try:
            self._compile(source, path)
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise CompileError(f"the compile cache cannot be used ({error})") from error

    def _compile(self, source: str, path: Path) -> None:
        self._cache.mkdir(parents=True, exist_ok=True)
        # Replicas may share the cache, so a library appears there only once it is whole.
        with tempfile.TemporaryDirectory(dir=self._cache) as scratch:
            log.info("compiling for this CPU, into %s", self._cache)
            output = Path(scratch, path.name)
            self._run(source, "-shared", "-pipe", f"-I{KERNELS}", f"-o{output}", TMPDIR=scratch)
            with output.open("rb") as library:
                os.fsync(library.fileno())
            output.replace(path)

    def _run(self, source: str, *arguments: str, **variables: str) -> str:
        command = [*self._command, *arguments, "-xc++", "-"]
        try:
            return subprocess.run(
                command,
                input=source,
                env=os.environ | variables,
                capture_output=True,
                text=True,
                errors="replace",
                check=True,
            ).stdout
        except OSError as error:
            raise CompileError(f"there is no C++ compiler ({error})") from error
        except subprocess.CalledProcessError as error:
            cause = next((line for line in error.stderr.splitlines() if "error" in line), "")
            raise CompileError(f"{command[0]} failed ({cause or error.returncode})") from error
