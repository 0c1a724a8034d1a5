"""The backends by name. An engine is imported only when it is chosen.

Another package adds one with an entry point in the group `tokenwire.backends`, which names a
function from `LoadOptions` to a `Backend` or a `TextBackend`.
"""

from dataclasses import dataclass, fields
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Engine
from tokenwire_backends.loading.sources import is_gguf
from tokenwire_backends.options import Flag, LoadOptions, flag_name

_PLUGINS = "tokenwire.backends"


@dataclass(frozen=True)
class _BuiltIn:
    module: str  # The module must define `create(options)`.
    imports: tuple[str, ...]
    install: str


_ENGINES = {
    "transformers": _BuiltIn(
        "transformers.backend", ("torch", "transformers"), "'tokenwire[transformers]'"
    ),
    "llama-cpp": _BuiltIn("llama_cpp.backend", ("llama_cpp",), "'tokenwire[llama-cpp]'"),
    "vllm": _BuiltIn("vllm.backend", ("vllm",), "'tokenwire[vllm]'"),
    "exllamav2": _BuiltIn(
        "exllamav2.backend", ("exllamav2", "transformers"), "'tokenwire[exllamav2]'"
    ),
    "chatglm": _BuiltIn(
        "python_generator.chatglm",
        ("torch", "transformers"),
        "'tokenwire[server]' torch sentencepiece 'transformers==4.40.*'",
    ),
    "python": _BuiltIn("python_generator.python", (), "'tokenwire[server]'"),
}


def backend_names() -> list[str]:
    return [*_ENGINES, *sorted(entry_points(group=_PLUGINS).names - _ENGINES.keys())]


def default_backend(model: str, revision: str | None) -> str:
    """Return what `auto` stands for. For a hub model that is not cached, this asks the hub."""
    return "llama-cpp" if is_gguf(model, revision) else "transformers"


def choose_backend(name: str, options: LoadOptions) -> str:
    """Resolve `auto`, and check that the backend is installed and honours every option given."""
    if name == "auto":
        name = default_backend(options.model, options.revision)
    if not (engine := _ENGINES.get(name)):
        if name not in backend_names():
            raise LoadError(f"--backend {name} is not known; use {', '.join(backend_names())}")
        return name
    if not all(find_spec(package) for package in engine.imports):
        raise LoadError(f"the {name} backend is not installed: pip install {engine.install}")
    unset = LoadOptions(model=options.model)
    for option in fields(LoadOptions):
        given = getattr(options, option.name) != getattr(unset, option.name)
        if given and name not in (Flag.of(option).backends or _ENGINES):
            raise LoadError(
                f"{flag_name(option)} does not apply to the {name} backend; leave it out"
            )
    return name


def create_backend(name: str, options: LoadOptions) -> Engine:
    """Import the engine, which can take seconds, and make a backend that is yet to load."""
    if name in _ENGINES:
        create = import_module(f"tokenwire_backends.{_ENGINES[name].module}").create
    else:
        create = entry_points(group=_PLUGINS)[name].load()
    backend: Engine = create(options)
    return backend
