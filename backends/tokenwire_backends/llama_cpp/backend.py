"""Load a GGUF model and put it on the batch loop."""

import logging
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tokenwire_backends.capabilities import Capability
from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Backend, ModelInfo
from tokenwire_backends.llama_cpp import bindings, huge_pages
from tokenwire_backends.llama_cpp.arguments import parse_arguments
from tokenwire_backends.llama_cpp.devices import MemoryUse, gpus
from tokenwire_backends.llama_cpp.fit import Fit
from tokenwire_backends.llama_cpp.library import api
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
from tokenwire_backends.runtime.sizing import MOST_EXTRA_LOGIT_ROWS

log = logging.getLogger(__name__)

_ALL_LAYERS = -1
_GPU_ARGUMENTS = {"tensor_split", "n_cpu_moe"}
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# Each cached prefix takes one of llama.cpp's sequence ids, which are few. If it also takes a state
# or a window, it gets room for a checkpoint and an answer for each slot.
_SPARE_SLOTS, _SPARE_STATES_PER_SLOT, _LEAST_SPARE_STATES = 48, 2, 8


def create(options: LoadOptions) -> Backend:
    return BatchedBackend(partial(load_model, options))


def load_model(options: LoadOptions) -> LoadedModel:
    if options.slots > bindings.MAX_SEQUENCES:
        raise LoadError(f"llama.cpp runs at most {bindings.MAX_SEQUENCES}; lower --max-concurrent")
    arguments = parse_arguments(options.engine_args)
    gpu_layers = _gpu_layers(options)
    if not gpu_layers and (placing := options.engine_args.keys() & _GPU_ARGUMENTS):
        raise LoadError(
            f"--engine-arg {min(placing)} needs a GPU, and none is in use; leave it out"
        )
    source = gguf_file(options.model, options.revision)
    load = partial(bindings.Model, source.path, n_gpu_layers=gpu_layers, **arguments.model)
    huge = not gpu_layers and "load_mode" not in arguments.model and _suits_huge_pages(source.path)
    model = load(huge_pages=huge)
    if not model.is_decoder_only:
        raise LoadError(
            f"{options.model} is a {model.architecture} model; serve a decoder-only language model"
        )
    if model.architecture == "cogvlm":
        # Its graph ignores which rows are asked for, and gives those of a batch's first tokens.
        raise LoadError(f"llama.cpp gives wrong logits for cogvlm; serve {options.model} elsewhere")
    loras = {name: model.load_lora(Path(path)) for name, path in options.adapters.items()}

    threads = options.threads or host.usable_threads()
    # Whoever serves float32 wants exact results, unless they chose the cache's type.
    exact = model.is_float32 and all(
        arguments.context.get(name, api.GGML_TYPE_F32) == api.GGML_TYPE_F32
        for name in ("type_k", "type_v")
    )
    parameters = partial(_context_parameters, threads, exact, arguments.context)
    outline = load(no_alloc=True, load_mode=api.LLAMA_LOAD_MODE_NONE)

    def measure(*sizes: int) -> MemoryUse:
        with closing(bindings.Context(outline, **parameters(*sizes))) as context:
            return context.memory_use()

    fit = Fit(measure, host.free_memory())
    most_spare = partial(_most_spare_slots, options, model)
    sizes, spare = fit.choose(
        options, window=model.window, attends=model.attends, most_spare=most_spare
    )
    device = ",".join(gpu.name for gpu in fit.gpus) or "cpu"
    log.info("llama.cpp: %s on %s, %d threads", model.quantization, device, threads)
    info = ModelInfo(
        context_length=sizes.context_length,
        end_ids=model.end_ids(),
        max_concurrent=sizes.slots,
        capabilities=loop_capabilities(float32=exact) | {Capability.LORA},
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
    chosen = parameters(sizes.cache_tokens, sizes.slots + spare, sizes.batch_tokens)
    served = LlamaCppModel(model, sizes, loras, chosen)
    cpu_threads = None if fit.gpus else EngineThreads(served.threads, served.use_threads)
    loop = BatchLoop.tuned(HostSamplingRunner(served), options, cpu_threads)
    return LoadedModel(info, GgufTokenizer(model), loop)


def _context_parameters(
    threads: int,
    exact: bool,
    overrides: Mapping[str, Any],
    cache_tokens: int,
    sequences: int,
    batch_tokens: int,
) -> dict[str, Any]:
    parameters = {
        "n_ctx": cache_tokens,
        "n_batch": batch_tokens,
        "n_seq_max": sequences,
        "n_outputs_max": sequences + MOST_EXTRA_LOGIT_ROWS,
        "n_threads": threads,
        "n_threads_batch": threads,
        "kv_unified": True,
        "swa_full": False,
        "no_perf": True,
    }
    if exact:
        # Both of llama.cpp's defaults round to float16.
        parameters |= {"type_k": api.GGML_TYPE_F32, "type_v": api.GGML_TYPE_F32}
        parameters |= {"flash_attn_type": api.LLAMA_FLASH_ATTN_TYPE_DISABLED}
    return {**parameters, **overrides}


def _most_spare_slots(options: LoadOptions, model: bindings.Model, slots: int) -> int:
    if options.no_prefix_cache:
        return 0
    wanted = _SPARE_SLOTS
    if model.has_recurrent_state or model.sliding_window:
        wanted = max(_SPARE_STATES_PER_SLOT * slots, _LEAST_SPARE_STATES)
    return min(wanted, bindings.MAX_SEQUENCES - slots)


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
    if gpus():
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
