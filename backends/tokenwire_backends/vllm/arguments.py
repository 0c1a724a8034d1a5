"""The operator's options as vLLM's configuration."""

import secrets
from dataclasses import fields
from pathlib import Path
from typing import Any

from vllm import AsyncEngineArgs
from vllm.config import StructuredOutputsConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_config
from vllm.usage.usage_lib import UsageContext

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.adapter_files import read_adapter
from tokenwire_backends.loading.checkpoint import SERVABLE, Checkpoint
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.sizing import default_context

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM's LoRA kernels come in these ranks.
# Each adapter that may share a step takes its memory from the KV cache, in use or not.
_DEFAULT_LORAS_IN_A_STEP = 16
_AUTO_FIT = -1


def check_names(options: LoadOptions) -> None:
    if unknown := options.engine_args.keys() - {field.name for field in fields(AsyncEngineArgs)}:
        raise LoadError(
            f"--engine-arg {min(unknown)} is not known to vLLM; see its AsyncEngineArgs"
        )


def read_checkpoint(options: LoadOptions) -> Checkpoint:
    """Read the configuration with vLLM's own parsers, which know more models than transformers."""

    def read_config(folder: Path) -> Any:
        # vLLM would guess the format from the weights, which may be yet to download.
        config_format = "hf" if (folder / "config.json").exists() else "mistral"
        config = get_config(folder, options.trust_remote_code, config_format=config_format)
        if config.is_encoder_decoder:
            what = f"{options.model} is an encoder-decoder model ({config.model_type})"
            raise LoadError(f"{what}; serve a decoder-only language model")
        return config

    return Checkpoint(options, read_config)


def engine_arguments(
    options: LoadOptions, checkpoint: Checkpoint, *, images: bool = False
) -> dict[str, Any]:
    """Return the fields of `AsyncEngineArgs`. A size of `None` leaves the choice to vLLM."""
    return {
        "model": str(checkpoint.folder),
        "dtype": options.dtype or "auto",
        "max_model_len": options.context_length or default_context(checkpoint.window),
        "max_num_seqs": options.max_concurrent,
        # vLLM's default is 0, with which every replica would give unseeded jobs the same draws.
        "seed": secrets.randbits(31),
        "trust_remote_code": options.trust_remote_code,
        "generation_config": "vllm",
        "disable_log_stats": True,
        "structured_outputs_config": StructuredOutputsConfig(backend="guidance"),
        # With this, a multimodal model loads no encoder, and sets no memory aside for one.
        "language_model_only": not images,
        **(_image_arguments() if images else {}),
        **_tokenizer_arguments(checkpoint.folder),
        **({"enable_prefix_caching": False} if options.no_prefix_cache else {}),
        **_lora_arguments(options),
        **options.engine_args,
    }


def engine_config(options: LoadOptions, arguments: dict[str, Any]) -> VllmConfig:
    """Fill in the batch sizes that `vllm serve` would choose for this device."""
    config = AsyncEngineArgs(**arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    model = config.model_config
    if model.runner_type != "generate" and "pooler_config" not in arguments:
        what = f"{options.model} is a {model.runner_type} model ({model.architecture})"
        raise LoadError(f"{what}; {SERVABLE}")
    chosen = options.context_length or "max_model_len" in options.engine_args
    if model.runner_type == "generate" and not chosen:
        # The engine then shortens the context to what its KV cache holds. As an argument, -1 would
        # start from the model's whole window, and size each slot's buffers for that.
        model.original_max_model_len = _AUTO_FIT
    return config


def slot_count(options: LoadOptions, config: VllmConfig) -> int:
    """Return how many jobs run at once in all.

    vLLM's limit holds for each data-parallel rank, and `--max-concurrent` for them all.
    """
    ranks = 1 if options.max_concurrent else config.parallel_config.data_parallel_size
    return int(config.scheduler_config.max_num_seqs * ranks)


def _image_arguments() -> dict[str, Any]:
    return {
        "limit_mm_per_prompt": {"video": 0, "audio": 0},
        # vLLM's own cache would have to see the images in the order of the engine's requests.
        "mm_processor_cache_gb": 0,
        # A CPU takes minutes to encode the largest batch, and sizes its KV cache without that.
        "skip_mm_profiling": current_platform.is_cpu(),
    }


def _tokenizer_arguments(folder: Path) -> dict[str, Any]:
    """Choose among a Mistral model's tokenizers one that vLLM can build grammars on."""
    if (folder / "tekken.json").exists():
        return {} if (folder / "tokenizer.json").exists() else {"tokenizer_mode": "mistral"}
    return {"tokenizer_mode": "hf"} if any(folder.glob("tokenizer.model.v*")) else {}


def _lora_arguments(options: LoadOptions) -> dict[str, Any]:
    ranks = []
    for name, path in options.adapters.items():
        if not (lora := read_adapter(name, path).lora):
            raise LoadError(f"the adapter {name} is a soft prompt; use --backend transformers")
        ranks += [len(down) for down, _ in lora.values()]
    if not ranks:
        return {}
    rank = next((size for size in _LORA_RANKS if size >= max(ranks)), max(ranks))
    count = len(options.adapters)
    gpu_slots = min(count, options.max_concurrent or _DEFAULT_LORAS_IN_A_STEP)
    # On a CPU, vLLM gives a request with no adapter the weights in its last slot: keep that empty.
    slots = count + 1 if current_platform.is_cpu() else gpu_slots
    return {
        "enable_lora": True,
        "max_lora_rank": rank,
        "max_loras": slots,
        "max_cpu_loras": max(count, slots),
    }
