"""Load a GGUF model and put it on the batch loop."""

import logging
from functools import partial
from pathlib import Path

from tokenwire_backends.capabilities import Capability
from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Backend, ModelInfo
from tokenwire_backends.llama_cpp import bindings, huge_pages
from tokenwire_backends.llama_cpp.model import LlamaCppModel
from tokenwire_backends.llama_cpp.tokenizer import GgufTokenizer
from tokenwire_backends.loading import host
from tokenwire_backends.loading.fingerprint import fingerprint_files
from tokenwire_backends.loading.sources import gguf_file, gguf_parts
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.cores import EngineThreads
from tokenwire_backends.runtime.engine import BatchedBackend, LoadedModel
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner
from tokenwire_backends.runtime.loop import BatchLoop, loop_capabilities
from tokenwire_backends.runtime.sizing import GpuPolicy, choose_sizes

log = logging.getLogger(__name__)

_ALL_LAYERS = -1
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# All logits are copied to the host, which samples one row at a time.
_GPU = GpuPolicy(most_slots=64)
# Each slot takes a whole recurrent state, which no memory budget counts.
_RECURRENT_GPU = GpuPolicy(most_slots=16)
# The scheduler depends on these parameters, so `--engine-arg` may not change them.
_OWN_FLAGS = {
    "n_ctx": "--cache-tokens",
    "n_seq_max": "--max-concurrent",
    "n_gpu_layers": "--gpu-layers",
    "n_batch": "n_ubatch",
    "n_outputs_max": "--max-concurrent",
    "kv_unified": "--cache-tokens",
    "swa_full": "--cache-tokens",
}


def create(options: LoadOptions) -> Backend:
    return BatchedBackend(partial(load_model, options))


def load_model(options: LoadOptions) -> LoadedModel:
    if options.slots > bindings.MAX_SEQUENCES:
        raise LoadError(f"llama.cpp runs at most {bindings.MAX_SEQUENCES}; lower --max-concurrent")
    if reserved := options.engine_args.keys() & _OWN_FLAGS.keys():
        name = min(reserved)
        raise LoadError(f"--engine-arg {name} is set by Tokenwire; use {_OWN_FLAGS[name]}")
    model_arguments, context_arguments = bindings.split_arguments(options.engine_args)
    gpu_layers = _gpu_layers(options)
    source = gguf_file(options.model, options.revision)
    huge = not gpu_layers and "load_mode" not in model_arguments and _suits_huge_pages(source.path)
    model = bindings.Model(source.path, huge_pages=huge, n_gpu_layers=gpu_layers, **model_arguments)
    if not model.is_decoder_only:
        raise LoadError(
            f"{options.model} is a {model.architecture} model; serve a decoder-only language model"
        )

    loras = {name: model.load_lora(Path(path)) for name, path in options.adapters.items()}

    gpus = bindings.gpus() if gpu_layers else []
    sizes = choose_sizes(
        options,
        window=model.window,
        bytes_per_token=model.cache_values_per_token * (4 if model.is_float32 else 2),
        free_bytes=sum(gpu.free_bytes for gpu in gpus) if gpus else host.free_memory(),
        gpu=(_RECURRENT_GPU if model.has_recurrent_state else _GPU) if gpus else None,
    )
    threads = options.threads or host.usable_threads()
    device = ",".join(gpu.name for gpu in gpus) or "cpu"
    log.info("llama.cpp: %s on %s, %d threads", model.quantization, device, threads)
    info = ModelInfo(
        context_length=sizes.context_length,
        end_ids=model.end_ids(),
        max_concurrent=sizes.slots,
        capabilities=loop_capabilities(float32=model.is_float32) | {Capability.LORA},
        chat_template=model.chat_template(),
        tool_template=model.chat_template(b"tool_use"),
        sampling_defaults=_sampling_defaults(model),
        fingerprint=fingerprint_files(gguf_parts(source.path)),
        revision=source.revision,
        device=device,
        quantization=model.quantization,
        versions={"llama-cpp-python": bindings.VERSION},
        adapters=dict.fromkeys(loras, 0),
    )
    served = LlamaCppModel(model, sizes, threads, loras, context_arguments)
    cpu_threads = None if gpus else EngineThreads(served.threads, served.use_threads)
    loop = BatchLoop.tuned(HostSamplingRunner(served), options, cpu_threads)
    return LoadedModel(info, GgufTokenizer(model), loop)


def _suits_huge_pages(path: Path) -> bool:
    """Return whether to load the weights into huge pages.

    A model that barely fits stays mapped, so that the kernel can page it out.
    """
    size = sum(part.stat().st_size for part in gguf_parts(path) if part.exists())
    return huge_pages.available() and size < host.free_memory() // 2


def _gpu_layers(options: LoadOptions) -> int:
    if options.device == "cpu":
        if options.gpu_layers:
            raise LoadError("--gpu-layers contradicts --device cpu; leave one of them out")
        return 0
    if bindings.gpus():
        if options.device not in (None, "gpu", "cuda"):
            raise LoadError("llama.cpp takes --device cpu or gpu; pick a GPU with --engine-arg")
        return _ALL_LAYERS if options.gpu_layers is None else options.gpu_layers
    if options.gpu_layers or options.device:
        flag = "--gpu-layers" if options.gpu_layers else f"--device {options.device}"
        hint = "leave it out, or rebuild llama-cpp-python with CMAKE_ARGS=-DGGML_CUDA=on"
        raise LoadError(f"{flag} asks for a GPU, but llama.cpp finds none; {hint}")
    return 0


def _sampling_defaults(model: bindings.Model) -> dict[str, float]:
    values = {name: model.metadata(f"general.sampling.{k}") for name, k in _SAMPLING_KEYS.items()}
    return {name: float(value) for name, value in values.items() if value}
