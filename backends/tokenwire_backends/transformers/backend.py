"""Load a transformers model. One that generates goes on the batch loop."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from tokenwire_backends.capabilities import Capability
from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Engine
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.loading.watch import WatchedFiles
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.drafts.prediction import use_prediction_layer
from tokenwire_backends.runtime.engine import BatchedBackend, ImageSupport, LoadedModel
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner
from tokenwire_backends.runtime.loop import BatchLoop, loop_capabilities
from tokenwire_backends.runtime.pooling_engine import PoolingEngine
from tokenwire_backends.runtime.sizing import GpuPolicy, Sizes
from tokenwire_backends.transformers.batch import Adapters
from tokenwire_backends.transformers.device import choose_device, free_memory
from tokenwire_backends.transformers.gpu.attention import TritonOperators
from tokenwire_backends.transformers.gpu.model import GpuModel
from tokenwire_backends.transformers.gpu.startup import start_on_gpu
from tokenwire_backends.transformers.loading import prediction
from tokenwire_backends.transformers.loading.adapters import load_adapters
from tokenwire_backends.transformers.loading.model_class import towers
from tokenwire_backends.transformers.loading.rope import short_window
from tokenwire_backends.transformers.loading.setup import TorchSetup
from tokenwire_backends.transformers.model import PackedModel, TorchModel
from tokenwire_backends.transformers.ops import Operators
from tokenwire_backends.transformers.paged import fit_sizes
from tokenwire_backends.transformers.patch.latent import absorb_up_projections, latent_layers
from tokenwire_backends.transformers.paths import choose_packed_path
from tokenwire_backends.transformers.pooling.loading import load_pooler
from tokenwire_backends.transformers.prediction import HiddenStateModel, PredictionLayer
from tokenwire_backends.transformers.serial import SerialModel
from tokenwire_backends.transformers.verify import FLOAT32_TOLERANCE, TRIAL_SIZES, TRIAL_TEXT, Trial
from tokenwire_backends.transformers.vision.features import Features
from tokenwire_backends.transformers.vision.startup import ImageTrial

log = logging.getLogger(__name__)

# A step then spends its time on reading weights, which a larger batch shares.
_SLOTS_WHEN_OFFLOADING = 64


def create(options: LoadOptions) -> Engine:
    choose_device(options.device)  # A wrong device is refused before anything is downloaded.
    checkpoint = Checkpoint(options)
    if checkpoint.pooling:
        return PoolingEngine(partial(load_pooler, options, checkpoint))
    return BatchedBackend(partial(load_model, options, checkpoint))


def load_model(
    options: LoadOptions, checkpoint: Checkpoint | None = None, *, gpu_path: bool = False
) -> LoadedModel:
    """Load the model. `gpu_path` takes the CUDA path on any device, so that a CPU can test it."""
    checkpoint = checkpoint or Checkpoint(options)
    tokenizer = checkpoint.tokenizer()
    setup = TorchSetup(options, checkpoint, gpu_path=gpu_path)
    window = checkpoint.window
    if not options.context_length:
        window = short_window(checkpoint.config) or window
    model, device, quantized = setup.model, setup.device, setup.quantized or bool(options.kv_dtype)
    adapters = load_adapters(model, options.adapters, device)
    text_ids, images = tokenizer.encode(TRIAL_TEXT), None
    trial = Trial(model, adapters.loras, device, text_ids, quantized=quantized)
    if towers(model, "vision_config"):
        images = ImageTrial(model, checkpoint, tokenizer.vocabulary.pieces, device, trial, text_ids)
    # The GPU's runner keeps no hidden states, and offloading leaves no room for another layer.
    predicts = options.drafts_by_itself and not (setup.gpu or options.max_memory)
    weights = prediction.read_weights(checkpoint) if predicts else {}
    kind = HiddenStateModel if weights else PackedModel
    path, served = _choose_path(setup, kind, adapters, images.example if images else None, trial)
    _check_kv_dtype(options.kv_dtype, served, trial)
    layer = None
    if isinstance(served, HiddenStateModel):
        with trial.attempt("prediction-layer", "its prediction layer"):
            setup.pack(loaded := prediction.load_layer(weights, model))
            operators = type(served.operators)(served.operators.kv_dtype, device)
            layer = PredictionLayer(loaded, model, operators, compiles=path == "compiled")
    memory = served.memory()
    encoder = images.passed(served) if images else None
    setup.finish()

    on_cpu = device.type == "cpu"

    def fit(policy: GpuPolicy | None) -> Sizes:
        wanted = options
        if setup.offloaded_bytes and not options.max_concurrent and served.can_truncate:
            wanted = replace(options, max_concurrent=_SLOTS_WHEN_OFFLOADING)
        # Metal's memory is resident from the start, and whoever caps the weights has none to spare.
        grows = on_cpu and not (policy or options.max_memory)
        return fit_sizes(served, memory, wanted, window, free_memory(device), policy, grows=grows)

    if setup.gpu:
        runner = start_on_gpu(model, served, trial, options, fit, device)
    else:
        served.resize(fit(None))
        runner = HostSamplingRunner(served, WatchedFiles(checkpoint.weights if on_cpu else ()))

    is_float32 = setup.weights == "float32" and not options.kv_dtype
    info = setup.info(
        path,
        trial,
        context_length=runner.sizes.context_length,
        max_concurrent=runner.sizes.slots,
        capabilities=loop_capabilities(exact=path == "compiled" or is_float32)
        | {Capability.LORA, Capability.SOFT_PROMPTS},
        adapters=adapters.soft_tokens,
    )
    loop = BatchLoop.tuned(runner, options, setup.engine_threads())
    if layer:
        use_prediction_layer(loop, served, layer, tokenizer)
    cached = not options.no_prefix_cache
    support = ImageSupport(encoder, runner.sizes.batch_tokens, cached) if encoder else None
    return LoadedModel(info, tokenizer, loop, support, setup.short_window)


def _check_kv_dtype(wanted: str | None, served: TorchModel, trial: Trial) -> None:
    """Log the type of a paged cache, and raise if the operator has asked for another."""
    name = str(served.operators.kv_dtype).removeprefix("torch.")
    is_paged = isinstance(served, PackedModel)
    if wanted and not (is_paged and name == wanted):
        cause = trial.failures.get("uncompiled", "its weights or this CPU rule them out")
        what = f"--kv-dtype {wanted} needs the CPU's kernels, which this model cannot take"
        raise LoadError(f"{what} ({cause}); leave it out")
    if is_paged:
        log.info("the KV cache holds %s", name)


def _choose_path(
    setup: TorchSetup,
    kind: type[PackedModel],
    adapters: Adapters,
    image: Features | None,
    trial: Trial,
) -> tuple[str, TorchModel]:
    """Return the path's name and the model on it, which is yet to be given its sizes."""

    def make(operators: Operators) -> PackedModel:
        own = GpuModel if isinstance(operators, TritonOperators) else kind
        return own(setup.model, operators, adapters, image)

    def check(candidate: TorchModel) -> None:
        candidate.resize(TRIAL_SIZES)
        trial.check(candidate)

    layers = latent_layers(setup.model)
    absorb = partial(absorb_up_projections, layers, adapters.layers) if layers else None
    if packed := choose_packed_path(setup, setup.kv_dtype(), trial, make, check, absorb):
        return packed
    kv_dtype = torch.float16 if setup.quantized else setup.model.dtype
    with trial.attempt("serial", "the serial path"):
        serial = partial(
            SerialModel, setup.model, Operators(kv_dtype, setup.device), adapters, image
        )
        chunked, chosen = serial(), serial(token_by_token=True)
        # Mamba drops its recurrent state before a chunk. The tolerance of 16 bits would let that
        # pass, so the error of single tokens shows how much is due to rounding.
        with suppress(Exception):  # Some models refuse a chunk outright.
            error = trial.error_of(chunked)
            if error <= FLOAT32_TOLERANCE or error <= 2 * trial.error_of(chosen):
                chosen = chunked
        check(chosen)
        return "serial", chosen
    cause, name = trial.failures["serial"], type(setup.model).__name__
    raise LoadError(f"{name} cannot generate step by step ({cause}); serve another model")
