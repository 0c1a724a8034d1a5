"""The backends by name. An engine is imported only when it is chosen."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Backend, LoadOptions
from tokenwire_backends.sources import is_gguf


@dataclass(frozen=True)
class _Engine:
    module: str  # Has `create(options) -> Backend`.
    imports: tuple[str, ...]
    options: frozenset[str]  # Which of `_ENGINE_OPTIONS` it honours.


_ENGINE_OPTIONS = ("dtype", "gpu_layers", "trust_remote_code")

# Each name is also the name of the extra that installs the engine.
_ENGINES = {
    "transformers": _Engine(
        "tokenwire_backends.transformers.backend",
        imports=("torch", "transformers"),
        options=frozenset({"dtype", "trust_remote_code"}),
    ),
    "llama-cpp": _Engine(
        "tokenwire_backends.llama_cpp.backend",
        imports=("llama_cpp",),
        options=frozenset({"gpu_layers"}),
    ),
}

BACKEND_NAMES = tuple(_ENGINES)


def choose_backend(name: str, options: LoadOptions) -> str:
    """Resolve `auto`, and check that the backend is installed and honours every option given."""
    if name == "auto":
        name = "llama-cpp" if is_gguf(options.model) else "transformers"
    engine = _ENGINES[name]
    if not all(find_spec(package) for package in engine.imports):
        raise LoadError(f"the {name} backend is not installed: pip install 'tokenwire[{name}]'")
    unset = LoadOptions(model=options.model)
    for option in _ENGINE_OPTIONS:
        if option not in engine.options and getattr(options, option) != getattr(unset, option):
            flag = "--" + option.replace("_", "-")
            raise LoadError(f"{flag} does not apply to the {name} backend; leave it out")
    return name


def create_backend(name: str, options: LoadOptions) -> Backend:
    """Import the engine, which can take seconds, and make a backend that is yet to load."""
    backend: Backend = import_module(_ENGINES[name].module).create(options)
    return backend
