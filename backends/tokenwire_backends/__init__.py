"""Engines behind one small interface: token ids in, token ids out."""

from tokenwire_backends.errors import EngineDead, JobFailed, LoadError, Unsupported
from tokenwire_backends.interface import (
    TOKEN_CAPABILITIES,
    Backend,
    EngineStats,
    Job,
    LoadOptions,
    ModelFacts,
    Sampling,
    Score,
    Step,
    TextJob,
    TextStep,
    Tokenizer,
    Vocabulary,
)

__all__ = [
    "TOKEN_CAPABILITIES",
    "Backend",
    "EngineDead",
    "EngineStats",
    "Job",
    "JobFailed",
    "LoadError",
    "LoadOptions",
    "ModelFacts",
    "Sampling",
    "Score",
    "Step",
    "TextJob",
    "TextStep",
    "Tokenizer",
    "Unsupported",
    "Vocabulary",
]
