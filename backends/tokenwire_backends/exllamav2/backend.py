"""Refuse a machine with no GPU before importing ExLlamaV2, whose import compiles for minutes."""

import logging

import torch

from tokenwire_backends.errors import LoadError, first_line
from tokenwire_backends.interface import Backend
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.engine import BatchedBackend, LoadedModel

log = logging.getLogger(__name__)


def create(options: LoadOptions) -> Backend:
    if not torch.cuda.is_available():
        hint = "on a CPU, use --backend llama-cpp or transformers"
        raise LoadError(f"ExLlamaV2 needs a GPU, and torch {torch.__version__} finds none; {hint}")
    return BatchedBackend(lambda: _import_and_load(options))


def _import_and_load(options: LoadOptions) -> LoadedModel:
    log.info("importing ExLlamaV2; the first time, that compiles its extension for minutes")
    try:
        from tokenwire_backends.exllamav2.loading import load_model
    except Exception as error:
        hint = "it needs ninja, a C++ compiler, and CUDA_HOME set to a toolkit that matches torch"
        raise LoadError(f"cannot import ExLlamaV2 ({first_line(error)[:200]}); {hint}") from error
    return load_model(options)
