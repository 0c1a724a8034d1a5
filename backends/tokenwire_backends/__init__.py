"""Engines behind one small interface: token ids in, token ids out.

The names that this module exports are stable. Its submodules are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenwire_backends.capabilities import TOKEN_CAPABILITIES, Capability
from tokenwire_backends.errors import EngineDead, JobFailed, LoadError, Unsupported
from tokenwire_backends.interface import (
    Backend,
    EngineStats,
    Job,
    ModelInfo,
    Sampling,
    Step,
    TextBackend,
    TextJob,
    TextStep,
    Tokenizer,
    TokenLogprob,
    Vocabulary,
)
from tokenwire_backends.options import LoadOptions

if TYPE_CHECKING:
    from tokenwire_backends.runtime.host_sampling import LogitsModel
    from tokenwire_backends.runtime.plugin import batched_backend
    from tokenwire_backends.runtime.runner import Segment
    from tokenwire_backends.runtime.sizing import Sizes

__all__ = [
    "TOKEN_CAPABILITIES",
    "Backend",
    "Capability",
    "EngineDead",
    "EngineStats",
    "Job",
    "JobFailed",
    "LoadError",
    "LoadOptions",
    "LogitsModel",
    "ModelInfo",
    "Sampling",
    "Segment",
    "Sizes",
    "Step",
    "TextBackend",
    "TextJob",
    "TextStep",
    "TokenLogprob",
    "Tokenizer",
    "Unsupported",
    "Vocabulary",
    "batched_backend",
]

# The batch loop needs NumPy, which `tokenwire --help` must work without.
_LAZY_MODULES = {
    "LogitsModel": "host_sampling",
    "Segment": "runner",
    "Sizes": "sizing",
    "batched_backend": "plugin",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.runtime.{_LAZY_MODULES[name]}"), name)
