"""The backends by name. An engine is imported only when it is chosen.

Another package adds one with an entry point in the group `tokenwire.backends`, which names a
function from `LoadOptions` to `Backend`.
"""

from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Backend, LoadOptions
from tokenwire_backends.loading.sources import is_gguf

_PLUGINS = "tokenwire.backends"


@dataclass(frozen=True)
class _Engine:
    module: str  # Has `create(options) -> Backend`.
    imports: tuple[str, ...]
    install: str
    options: str  # Which of `_FLAGS` it honours.


# The options that not every engine can honour.
_FLAGS = {
    name: "--" + name.replace("_", "-")
    for name in (
        *("revision", "cache_tokens", "threads", "device", "dtype", "gpu_layers"),
        *("trust_remote_code", "max_memory", "offload_folder", "loader", "loop_text"),
        *("no_prefix_cache", "quantize", "compile_cache"),
    )
} | {"adapters": "--adapter"}

_ENGINES = {
    "transformers": _Engine(
        "transformers.backend",
        ("torch", "transformers"),
        "'tokenwire[transformers]'",
        "revision cache_tokens threads device dtype trust_remote_code adapters"
        " max_memory offload_folder no_prefix_cache quantize compile_cache",
    ),
    "llama-cpp": _Engine(
        "llama_cpp.backend",
        ("llama_cpp",),
        "'tokenwire[llama-cpp]'",
        "revision cache_tokens threads device gpu_layers adapters no_prefix_cache",
    ),
    "vllm": _Engine(
        "vllm.backend",
        ("vllm",),
        "'tokenwire[vllm]'",
        "revision dtype trust_remote_code adapters no_prefix_cache",
    ),
    "exllamav2": _Engine(
        "exllamav2.backend",
        ("exllamav2", "transformers"),
        "'tokenwire[exllamav2]'",
        "revision cache_tokens",
    ),
    "chatglm": _Engine(
        "python_generator.chatglm",
        ("torch", "transformers"),
        "'tokenwire[server]' torch sentencepiece 'transformers==4.40.*'",
        "revision threads device dtype trust_remote_code",
    ),
    "python": _Engine(
        "python_generator.python",
        (),
        "'tokenwire[server]'",
        "revision threads device dtype trust_remote_code loader loop_text",
    ),
}


def backend_names() -> list[str]:
    return [*_ENGINES, *sorted(entry_points(group=_PLUGINS).names - _ENGINES.keys())]


def choose_backend(name: str, options: LoadOptions) -> str:
    """Resolve `auto`, and check that the backend is installed and honours every option given."""
    if name == "auto":
        name = "llama-cpp" if is_gguf(options.model) else "transformers"
    if not (engine := _ENGINES.get(name)):
        if name not in backend_names():
            raise LoadError(f"--backend {name} is not known; use {', '.join(backend_names())}")
        return name
    if not all(find_spec(package) for package in engine.imports):
        raise LoadError(f"the {name} backend is not installed: pip install {engine.install}")
    unset = LoadOptions(model=options.model)
    for option, flag in _FLAGS.items():
        given = getattr(options, option) != getattr(unset, option)
        if given and option not in engine.options.split():
            raise LoadError(f"{flag} does not apply to the {name} backend; leave it out")
    return name


def create_backend(name: str, options: LoadOptions) -> Backend:
    """Import the engine, which can take seconds, and make a backend that is yet to load."""
    if name in _ENGINES:
        create = import_module(f"tokenwire_backends.{_ENGINES[name].module}").create
    else:
        create = entry_points(group=_PLUGINS)[name].load()
    backend: Backend = create(options)
    return backend
