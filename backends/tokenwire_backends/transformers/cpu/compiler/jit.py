"""Compile each kernel at its first use, which for a server is in its check at start."""

import hashlib
import logging
import os
import pickle
import subprocess
import sys
import threading
from array import array
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenwire_backends.errors import LoadError
from tokenwire_backends.transformers.cpu.compiler.arguments import Arguments, Layout
from tokenwire_backends.transformers.cpu.compiler.cache import cached
from tokenwire_backends.transformers.cpu.compiler.machine_code import TARGET, Library
from tokenwire_backends.transformers.cpu.kernels.launch import Batch, Kernel

log = logging.getLogger(__name__)

_COUNTS = {name: 0 for name, kind in Batch.__annotations__.items() if kind is int}
_NO_BATCH = dict.fromkeys(Batch._fields, array("i")) | _COUNTS


def batch_arguments(**fields: Any) -> Arguments:
    """Describe a batch. The fields that are left out are empty."""
    return Arguments(Batch, _NO_BATCH | fields)


def start_module(name: str) -> Any:
    """Run a module in a process with pipes for its input and output. It must end with its input."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # In a group of its own, it is spared the terminal's Ctrl-C.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", name], env=variables, process_group=0, **pipes
    )


class Stage(NamedTuple):
    """A compiled kernel with its arguments."""

    entry: int
    arguments: Arguments
    # A product with offloaded weights has one projection, and this returns its tiles' address.
    fetch: Callable[[], int] | None = None


class _Compiler:
    """The machine code of this process, which stays loaded until the process ends."""

    def __init__(self) -> None:
        self.cache: Path | None = None
        package = Path(__file__).parents[1]
        sources = sorted([*package.glob("compiler/*.py"), *package.glob("kernels/*.py")])
        self._version = hashlib.sha256(repr([TARGET, *map(Path.read_text, sources)]).encode())
        self._libraries: dict[Any, Library] = {}
        self._lock = threading.Lock()
        self._frontend: Any = None

    def stage(self, kernel: Kernel, **fields: Any) -> Stage:
        """Bind a kernel to the fields of its record."""
        arguments = Arguments(next(iter(kernel.function.__annotations__.values())), fields)
        request = kernel.name, arguments.layout
        library = self.library(request, partial(self._compile, *request))
        return Stage(library.address("entry"), arguments)

    def library(self, description: Any, build: Callable[[], bytes]) -> Library:
        """Return the code that `build` makes. `description` holds all that it depends on."""
        with self._lock:
            if description not in self._libraries:
                (digest := self._version.copy()).update(repr(description).encode())
                code = cached(self.cache, digest.hexdigest()[:32], build)
                self._libraries[description] = Library(code)
            return self._libraries[description]

    def finish(self) -> None:
        """End Numba's process, if there is one. Another starts if more kernels are needed."""
        if frontend := self._frontend:
            self._frontend = None
            frontend.kill()
            frontend.communicate()

    def _compile(self, name: str, layout: Layout) -> bytes:
        if not self._frontend:
            log.info("compiling kernels for this CPU, into %s", self.cache or "memory")
            self._frontend = start_module(f"{__package__}.frontend")
        try:
            pickle.dump((name, layout, batch_arguments().layout), self._frontend.stdin)
            self._frontend.stdin.flush()
            return bytes(pickle.load(self._frontend.stdout))
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.finish()
            what = f"Numba could not compile the kernel {name.rpartition('.')[2]}"
            raise LoadError(f"{what}; see its output above, or free some memory") from error


COMPILER = _Compiler()
stage = COMPILER.stage
