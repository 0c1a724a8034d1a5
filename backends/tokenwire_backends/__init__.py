"""Engines behind one small interface: token ids in, token ids out."""

from tokenwire_backends.errors import EngineDead, JobFailed, LoadError
from tokenwire_backends.interface import (
    Backend,
    Job,
    LoadOptions,
    ModelFacts,
    Sampling,
    Step,
    Tokenizer,
    Vocabulary,
)

__all__ = [
    "Backend",
    "EngineDead",
    "Job",
    "JobFailed",
    "LoadError",
    "LoadOptions",
    "ModelFacts",
    "Sampling",
    "Step",
    "Tokenizer",
    "Vocabulary",
]
