"""Load a transformers model and put it on the batch loop."""

import logging
import os
from functools import partial
from typing import Any

import torch
import transformers

from tokenwire_backends.loading import host
from tokenwire_backends.runtime.engine import BatchedBackend, LoadedModel
from tokenwire_backends.runtime.loop import BatchLoop, loop_capabilities
from tokenwire_backends.runtime.sizing import choose_sizes
from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.checkpoint import Checkpoint, reading
from tokenwire_backends.interface import Backend, LoadOptions
from tokenwire_backends.transformers.adapters import Adapters
from tokenwire_backends.transformers.cpu_linear import use_onednn
from tokenwire_backends.transformers.device import choose_device, choose_dtype, free_memory
from tokenwire_backends.transformers.offload import offload_arguments
from tokenwire_backends.transformers.runner_choice import choose_runner

log = logging.getLogger(__name__)

_TRIAL_TEXT = "The quick brown fox jumps over the lazy dog."


def create(options: LoadOptions) -> Backend:
    # One text is tokenized at a time, so the library's thread pool would only crowd the engine's.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    return BatchedBackend(partial(load_model, options))


def load_model(options: LoadOptions) -> LoadedModel:
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    threads = options.threads or host.usable_threads()
    torch.set_num_threads(threads)

    checkpoint = Checkpoint(options)
    tokenizer = checkpoint.tokenizer()
    window = _settle_long_rope(checkpoint.config, options.context_length) or checkpoint.window
    model = _load_weights(checkpoint, options, dtype, device)
    adapters = Adapters(model, options.adapters, device)
    make_runner, bytes_per_token = choose_runner(
        model, adapters, device, tokenizer.encode(_TRIAL_TEXT)
    )
    if not options.max_memory:
        use_onednn(model)
    adapters.attach()
    sizes = choose_sizes(
        options,
        window=window,
        bytes_per_token=bytes_per_token,
        free_bytes=free_memory(device),
        gpu=device.type != "cpu",
    )
    quantization = checkpoint.quantization or str(model.dtype).removeprefix("torch.")
    log.info("transformers: %s on %s, %d threads", quantization, device, threads)
    facts = checkpoint.facts(
        context_length=sizes.context_length,
        max_concurrent=sizes.slots,
        capabilities=loop_capabilities(float32=quantization == "float32")
        | {"lora", "soft_prompts"},
        device=str(device),
        quantization=quantization,
        versions={"torch": str(torch.__version__), "transformers": transformers.__version__},
        adapters=adapters.soft_tokens,
    )
    return LoadedModel(facts, tokenizer, BatchLoop(make_runner(sizes), options).warm_up())


def _load_weights(
    checkpoint: Checkpoint, options: LoadOptions, dtype: torch.dtype | str, device: torch.device
) -> Any:
    placement = offload_arguments(options, device)
    # The library's bar and report would bury the one line that we give for a bad file.
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with reading(checkpoint.name, "weights"):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            config=checkpoint.config,
            dtype=dtype,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
            **{**placement, **options.engine_args},
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        # The library would fill them with random numbers and carry on.
        what = f"{len(missing)} of its weights, such as {missing[0]}"
        raise LoadError(f"{checkpoint.name} lacks {what}; download or save it again")
    return model.eval() if placement else model.to(device).eval()


def _settle_long_rope(config: Any, context_length: int | None) -> int | None:
    """LongRoPE switches factors by the longest sequence in a batch, so an answer would depend on
    its neighbours. Fix one set for good; returns the window if that is the short one."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    short_window: int = rope["original_max_position_embeddings"]
    if (context_length or 0) <= short_window:
        return short_window
    rope["short_factor"] = rope["long_factor"]
    return None
