"""Load a transformers model and put it on the batch loop."""

import hashlib
import logging
import os
from dataclasses import replace
from functools import partial

import torch
import transformers

from tokenwire_backends.capabilities import Capability
from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Backend
from tokenwire_backends.loading import host
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.cores import EngineThreads
from tokenwire_backends.runtime.engine import BatchedBackend, LoadedModel
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner
from tokenwire_backends.runtime.loop import BatchLoop, loop_capabilities
from tokenwire_backends.runtime.sizing import GpuPolicy, Sizes, choose_sizes
from tokenwire_backends.transformers.adapters import Adapters
from tokenwire_backends.transformers.cpu.compiler import CompileError, Compiler
from tokenwire_backends.transformers.cpu.library import Library
from tokenwire_backends.transformers.cpu.linear import check_linear_kernels
from tokenwire_backends.transformers.device import (
    choose_device,
    choose_dtype,
    free_memory,
    set_up_cuda,
)
from tokenwire_backends.transformers.execution_path import candidate_paths, choose_path
from tokenwire_backends.transformers.gpu.compiler import keep_compiled_code_in
from tokenwire_backends.transformers.gpu.startup import start_on_gpu
from tokenwire_backends.transformers.rope import freeze_rope, settle_long_rope
from tokenwire_backends.transformers.state_sizing import fit_states
from tokenwire_backends.transformers.trial import Trial
from tokenwire_backends.transformers.weights import is_quantized, load_weights

log = logging.getLogger(__name__)

_TRIAL_TEXT = "The quick brown fox jumps over the lazy dog."


def create(options: LoadOptions) -> Backend:
    # One text is tokenized at a time, so the library's thread pool would only crowd the engine's.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    return BatchedBackend(partial(load_model, options))


def load_model(options: LoadOptions, *, gpu_path: bool = False) -> LoadedModel:
    """Load the model. `gpu_path` takes the CUDA path on any device, so that a CPU can test it."""
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    threads = options.threads or host.usable_threads()
    torch.set_num_threads(threads)
    if device.type == "cuda":
        set_up_cuda(device)
    if gpu := gpu_path or device.type == "cuda":
        keep_compiled_code_in(host.compile_cache(options.compile_cache))

    checkpoint = Checkpoint(options)
    tokenizer = checkpoint.tokenizer()
    window = settle_long_rope(checkpoint.config, options.context_length) or checkpoint.window
    obstacle = _obstacle_to_prepacking(checkpoint, options, device)
    if obstacle and options.quantize:
        raise LoadError(f"--quantize {options.quantize} {obstacle}")
    prepack, quantized = not (obstacle or gpu), bool(options.quantize)
    library = _load_kernels(options) if prepack else None
    model = load_weights(checkpoint, options, dtype, device, library, prepack=prepack)
    stored = None
    if is_quantized(model):
        stored, prepack, library = checkpoint.quantization, False, None
    freeze_rope(model)
    adapters = Adapters(model, options.adapters, device)
    trial = Trial(model, adapters, device, tokenizer.encode(_TRIAL_TEXT), quantized=quantized)
    paths = candidate_paths(model, adapters, device, library, trial, quantized=quantized, gpu=gpu)
    path, served = choose_path(model, paths, trial)
    host.return_freed_memory()

    def fit_sizes(policy: GpuPolicy | None) -> Sizes:
        wanted, free_bytes = options, free_memory(device)
        if not served.can_truncate:
            slots, served.spare_slots = fit_states(options, served.bytes_per_slot, free_bytes)
            wanted = replace(options, max_concurrent=slots)
            free_bytes -= (slots + served.spare_slots) * served.bytes_per_slot
        memory = {"bytes_per_token": served.bytes_per_token, "free_bytes": free_bytes}
        return choose_sizes(wanted, window=window, **memory, gpu=policy)

    if gpu:
        runner = start_on_gpu(model, served, trial, options, fit_sizes, device)
    else:
        served.resize(fit_sizes(None))
        runner = HostSamplingRunner(served)
    fallbacks = ["compiled", "compiled-kernels"] if prepack and not library else []

    weights = options.quantize or stored or str(model.dtype).removeprefix("torch.")
    log.info("transformers: %s on %s, %d threads, on the %s path", weights, device, threads, path)
    if library:
        _advise_on_int8(library, quantized=quantized)
    info = checkpoint.info(
        context_length=runner.sizes.context_length,
        max_concurrent=runner.sizes.slots,
        capabilities=loop_capabilities(float32=weights == "float32")
        | {Capability.LORA, Capability.SOFT_PROMPTS},
        device=str(device),
        quantization=weights,
        execution_path=path,
        fallbacks=(*fallbacks, *trial.failures),
        versions={"torch": str(torch.__version__), "transformers": transformers.__version__},
        adapters=adapters.soft_tokens,
    )
    if quantized:
        identity = f"{info.fingerprint} {options.quantize}"
        info = replace(info, fingerprint=hashlib.sha256(identity.encode()).hexdigest())
    cpu_threads = EngineThreads(threads, torch.set_num_threads) if device.type == "cpu" else None
    return LoadedModel(info, tokenizer, BatchLoop.tuned(runner, options, cpu_threads))


def _obstacle_to_prepacking(
    checkpoint: Checkpoint, options: LoadOptions, device: torch.device
) -> str:
    """Return why the linear layers cannot be prepacked, or an empty string if they can."""
    if device.type != "cpu":
        return f"is for a CPU, and the model is on {device}; leave it out, or add --device cpu"
    if options.max_memory:
        return "does not work with --max-memory; leave one of them out"
    if checkpoint.quantization and options.quantize:
        return f"needs float weights, and these are {checkpoint.quantization}; leave it out"
    return ""


def _load_kernels(options: LoadOptions) -> Library | None:
    try:
        library = Library(Compiler(options.compile_cache))
        check_linear_kernels(library)
    except CompileError as error:
        log.warning("serving uncompiled, which is several times slower: %s", error)
        return None
    return library


def _advise_on_int8(library: Library, *, quantized: bool) -> None:
    if library.int8_instructions and quantized:
        log.info("int8 products use %s", library.int8_instructions)
    elif library.int8_instructions:
        log.info("--quantize int8 is faster on this CPU, and changes the answers slightly")
    elif quantized:
        log.warning("this CPU has no fast int8 kernel, so --quantize int8 saves only memory")
