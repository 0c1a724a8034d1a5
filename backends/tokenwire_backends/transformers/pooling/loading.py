"""Load an embedding model or a reranker, on the fastest path that matches its own forward pass."""

import logging
from collections.abc import Sequence
from functools import partial
from math import isclose
from typing import Any

import torch
import transformers
from packaging.specifiers import SpecifierSet

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.checkpoint import Checkpoint, reading
from tokenwire_backends.loading.pooling_files import PoolingFiles
from tokenwire_backends.options import LoadOptions, refuse_generation_options
from tokenwire_backends.pooling import PoolingInput, Vectors, pooling_capabilities
from tokenwire_backends.runtime.pooling_engine import (
    CPU_BATCH_TOKENS,
    GPU_BATCH_TOKENS,
    LoadedPooler,
    pooling_context,
)
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.cache import BLOCK_SIZE
from tokenwire_backends.transformers.device import fatal_device_errors
from tokenwire_backends.transformers.loading.rope import short_window
from tokenwire_backends.transformers.loading.setup import TorchSetup
from tokenwire_backends.transformers.paths import choose_packed_path
from tokenwire_backends.transformers.pooling.encoders import (
    Encoder,
    PackedEncoder,
    SerialEncoder,
    first_position,
    plain_batch,
)
from tokenwire_backends.transformers.pooling.heads import (
    ClassifierHead,
    Head,
    LogitHead,
    PoolingHead,
    logit_score,
)
from tokenwire_backends.transformers.verify import TRIAL_TEXT, Attempts

log = logging.getLogger(__name__)

# The longest is beyond the local attention of ModernBERT, and beyond one span of each kernel.
_TRIAL_LENGTHS = (5, 100, 21)


def load_pooler(
    options: LoadOptions, checkpoint: Checkpoint, *, gpu_path: bool = False
) -> LoadedPooler:
    """Load the model. `gpu_path` takes the CUDA path on any device, so that a CPU can test it."""
    refuse_generation_options(options)
    files, tokenizer = checkpoint.pooling, checkpoint.tokenizer()
    assert files
    _check_code(files, options)
    setup = TorchSetup(options, checkpoint, gpu_path=gpu_path)
    base = setup.model if files.modes else setup.model.base_model
    base.config.use_cache = False
    # Beyond its short window LongRoPE takes other frequencies, and a packed batch has only one set.
    window = short_window(checkpoint.config) or checkpoint.window
    window = window and window - first_position(base)
    context = pooling_context(options, window, files.trained_length)
    batch_tokens = CPU_BATCH_TOKENS if setup.device.type == "cpu" else GPU_BATCH_TOKENS

    sample_ids = tokenizer.encode(TRIAL_TEXT) * max(_TRIAL_LENGTHS)
    lengths = [min(length, context) for length in _TRIAL_LENGTHS]
    types = getattr(base.config, "type_vocab_size", 0)
    samples = [PoolingInput(sample_ids[n : 2 * n], n // 2 if types > 1 else n) for n in lengths]
    tokens, slots = max(batch_tokens, context), max(options.batch_inputs, len(samples))
    sizes = Sizes(
        context_length=context,
        slots=slots,
        cache_tokens=tokens + slots * BLOCK_SIZE,
        batch_tokens=tokens,
    )
    attempts = Attempts()
    with reading(checkpoint.name, "weights"):
        # A plain forward pass no longer runs once the model's attention is replaced.
        score = None if files.modes else _plain_score(files, setup, samples[0], has_types=types > 0)
        path, encoder = _choose_encoder(base, setup, sizes, samples, attempts, has_types=types > 0)
        pool = partial(_pool, encoder, _head(files, setup))
        outputs = pool(samples)
    pooling, tolerance = files.info(width=outputs.shape[1]), 10 * _tolerance(setup)
    if score is not None and not isclose(
        outputs[0, 0], score, rel_tol=tolerance, abs_tol=tolerance
    ):
        what = f"the head of {files.name} does not give the score of a plain forward pass"
        raise LoadError(f"{what}; serve another reranker")
    setup.finish()

    info = setup.info(
        path,
        attempts,
        context_length=context,
        max_concurrent=options.batch_inputs,
        capabilities=pooling_capabilities(pooling),
    )
    log.info("context %d tokens, %d tokens a batch", context, batch_tokens)
    return LoadedPooler(
        info=info,
        pooling=pooling,
        tokenizer=tokenizer,
        batch_tokens=batch_tokens,
        pool=pool,
        threads=setup.engine_threads(),
    )


def _check_code(files: PoolingFiles, options: LoadOptions) -> None:
    """Raise unless the code that would run is the one that the model's files ask for."""
    # transformers would quietly take its own class of the same model type.
    if files.own_class and not options.trust_remote_code:
        what = f"{files.name} runs code of its own, the class {files.own_class} of its auto_map"
        raise LoadError(f"{what}; read it, then pass --trust-remote-code")
    versions, installed = files.transformers_versions, transformers.__version__
    if not SpecifierSet(versions, prereleases=True).contains(installed):
        what = f"the requirements of {files.name} are transformers{versions}"
        raise LoadError(f"{what}, and {installed} is installed; install such a version")


@torch.inference_mode()
def _plain_score(
    files: PoolingFiles, setup: TorchSetup, sample: PoolingInput, *, has_types: bool
) -> float:
    logits = setup.model(**plain_batch([sample], setup.device, has_types)).logits
    if tokens := files.modules.score_tokens:
        logits = logit_score(logits[:, -1], tokens)
    return float(logits[0, 0])


def _head(files: PoolingFiles, setup: TorchSetup) -> Head:
    if files.modes:
        return PoolingHead(files.modules, setup.device)
    tokens = files.modules.score_tokens
    return LogitHead(setup.model, tokens) if tokens else ClassifierHead(setup.model)


def _tolerance(setup: TorchSetup) -> float:
    """Two runs round their activations differently in 8 or 16 bits."""
    return 1e-4 if setup.weights == "float32" else 0.1


@torch.inference_mode()
def _pool(encoder: Encoder, head: Head, inputs: Sequence[PoolingInput]) -> Vectors:
    with fatal_device_errors():
        states = encoder(inputs).split([len(each.token_ids) for each in inputs])
        outputs: Vectors = head(states, inputs).float().cpu().numpy()
    return outputs


def _choose_encoder(
    model: Any,
    setup: TorchSetup,
    sizes: Sizes,
    samples: list[PoolingInput],
    attempts: Attempts,
    *,
    has_types: bool,
) -> tuple[str, Encoder]:
    serial = SerialEncoder(model, setup.device, has_types=has_types)
    with torch.inference_mode():
        expected = serial(samples).float()

    @torch.inference_mode()
    def check(encoder: PackedEncoder) -> None:
        encoder.resize(sizes)
        error = (encoder(samples) - expected).norm() / expected.norm()
        if not error <= _tolerance(setup):
            raise ValueError(f"its states differ from a plain forward pass by {error:.2%}")

    make = partial(PackedEncoder, model, has_types=has_types)
    return choose_packed_path(setup, model.dtype, attempts, make, check) or ("serial", serial)
