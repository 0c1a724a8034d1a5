"""The backends by name. An engine is imported only when it is chosen.

Another package adds one with an entry point in the group `tokenwire.backends`, which names a
function from `LoadOptions` to a `Backend` or a `TextBackend`.
"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from tokenwire_backends.errors import LoadError, NeedsLlamaCpp
from tokenwire_backends.interface import Engine
from tokenwire_backends.loading.sources import is_gguf
from tokenwire_backends.options import Flag, LoadOptions, flag_name, given_options

log = logging.getLogger(__name__)

_PLUGINS = "tokenwire.backends"
_FOR_GGUF = ("transformers", "llama-cpp")
_GPU_LIBRARIES = ("cuda", "hip", "metal", "musa", "opencl", "sycl", "vulkan")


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


def check_backend(name: str, options: LoadOptions) -> None:
    """Refuse, before anything is loaded, a backend that is missing or would ignore an option."""
    if name == "auto":
        # For a hub model that is not cached, this asks the hub.
        if is_gguf(options.model, options.revision) and any(map(_is_installed, _FOR_GGUF)):
            return  # Its header decides.
        name = "transformers"
    if not (engine := _ENGINES.get(name)):
        if name not in backend_names():
            raise LoadError(f"--backend {name} is not known; use {', '.join(backend_names())}")
        return
    if not _is_installed(name):
        raise LoadError(f"the {name} backend is not installed: pip install {engine.install}")
    _check_options(name, options, f"the {name} backend")


def choose_backend(name: str, options: LoadOptions) -> tuple[str, Engine]:
    """Resolve `auto`, and make the backend. For a GGUF file this may download and compile it."""
    if name == "auto" and is_gguf(options.model, options.revision):
        try:
            _prefer_our_kernels(options)
            return "transformers", create_backend("transformers", options)
        except NeedsLlamaCpp as refusal:
            name, options, why = "llama-cpp", replace(options, compile_cache=None), refusal.args[0]
        if options.kv_dtype:
            what = f"--kv-dtype is not for llama.cpp, which serves this file since {why}"
            raise LoadError(f"{what}; leave it out")
        _check_options(name, options, "a GGUF file")
        if not _is_installed(name):
            what = f"{options.model} needs the llama-cpp backend, since {why}"
            raise LoadError(f"{what}: pip install {_ENGINES[name].install}")
        log.info("llama.cpp serves this file, since %s", why)
    name = "transformers" if name == "auto" else name
    return name, create_backend(name, options)


def create_backend(name: str, options: LoadOptions) -> Engine:
    """Import the engine, which can take seconds, and make a backend that is yet to load."""
    if options.draft_model and name in _ENGINES:
        from tokenwire_backends.runtime.draft_model import with_draft_model

        return with_draft_model(options, partial(_create, name))
    return _create(name, options)


def _create(name: str, options: LoadOptions) -> Engine:
    if name == "transformers" and is_gguf(options.model, options.revision):
        create = import_module("tokenwire_backends.transformers.gguf.backend").create
    elif name in _ENGINES:
        create = import_module(f"tokenwire_backends.{_ENGINES[name].module}").create
    else:
        create = entry_points(group=_PLUGINS)[name].load()
    backend: Engine = create(options)
    return backend


def _check_options(name: str, options: LoadOptions, subject: str) -> None:
    for option in given_options(options):
        if name not in (Flag.of(option).backends or _ENGINES):
            raise LoadError(f"{flag_name(option)} does not apply to {subject}; leave it out")


def _is_installed(name: str) -> bool:
    return all(map(find_spec, _ENGINES[name].imports))


def _prefer_our_kernels(options: LoadOptions) -> None:
    """Raise `NeedsLlamaCpp` unless they are installed, and llama.cpp has no GPU to offer."""
    if not (_is_installed("transformers") and all(map(find_spec, ("numba", "gguf")))):
        raise NeedsLlamaCpp("the transformers backend is not installed")
    spec = find_spec("llama_cpp")
    if options.device or options.gpu_layers == 0 or not (spec and spec.origin):
        return
    # Loading llama.cpp costs time and memory, so only a build for a GPU is asked.
    libraries = Path(spec.origin).with_name("lib")
    has_library = any(any(libraries.glob(f"*ggml-{kind}*")) for kind in _GPU_LIBRARIES)
    if has_library and import_module("tokenwire_backends.llama_cpp.devices").gpus():
        raise NeedsLlamaCpp("it finds a GPU")
