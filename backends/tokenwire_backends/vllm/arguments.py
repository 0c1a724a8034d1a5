"""The operator's options as the fields of vLLM's `AsyncEngineArgs`."""

from dataclasses import fields
from typing import Any

from vllm import AsyncEngineArgs
from vllm.config import StructuredOutputsConfig
from vllm.platforms import current_platform

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import LoadOptions
from tokenwire_backends.loading.adapter_files import read_adapter
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.runtime.sizing import default_context

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The sizes that its kernels come in.


def check_names(options: LoadOptions) -> None:
    for name in options.engine_args.keys() - {field.name for field in fields(AsyncEngineArgs)}:
        raise LoadError(f"--engine-arg {name} is not known to vLLM; see its AsyncEngineArgs")


def engine_arguments(options: LoadOptions, checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "model": str(checkpoint.folder),
        "dtype": options.dtype or "auto",
        "max_model_len": options.context_length or default_context(checkpoint.window),
        "max_num_seqs": options.slots,
        "trust_remote_code": options.trust_remote_code,
        "generation_config": "vllm",
        "disable_log_stats": True,
        "structured_outputs_config": StructuredOutputsConfig(backend="guidance"),
        **({"enable_prefix_caching": False} if options.no_prefix_cache else {}),
        **_lora_arguments(options),
        **options.engine_args,
    }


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
    # On a CPU, vLLM gives a request with no adapter the weights in its last slot: keep that empty.
    slots = count + 1 if current_platform.is_cpu() else min(count, options.slots)
    return {
        "enable_lora": True,
        "max_lora_rank": rank,
        "max_loras": slots,
        "max_cpu_loras": max(count, slots),
    }
