"""Load a model, its cache and the dynamic generator."""

import io
import json
import logging
import re
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import exllamav2
import torch
from exllamav2 import attn
from exllamav2.architecture import ExLlamaV2ArchParams
from exllamav2.generator import ExLlamaV2DynamicGenerator

from tokenwire_backends.capabilities import TOKEN_CAPABILITIES, Capability
from tokenwire_backends.errors import LoadError
from tokenwire_backends.exllamav2.loop import GeneratorLoop
from tokenwire_backends.exllamav2.windows import longest_context, mask_windows
from tokenwire_backends.loading.checkpoint import Checkpoint, reading, rope_of
from tokenwire_backends.loading.tensors import refuse_unread
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.engine import LoadedModel
from tokenwire_backends.runtime.sizing import GpuPolicy, Sizes, choose_sizes

log = logging.getLogger(__name__)

# All logits are copied to the host, which samples one row at a time.
_GPU = GpuPolicy(most_slots=64)
_PAGE_TOKENS = 256
_SHRINK = 0.9
# ExLlamaV2 does not report the tensors that it skips. These are of formats that it does not know.
_FOREIGN_SCALE = re.compile(r"\.(weight_\w+|\w+_scale_inv|pre_quant_scale|SCB)$")
_ORIGINAL_WINDOW = "original_max_position_embeddings"
# Each cache class comes with the bytes that one value takes, including its share of the scales.
_CACHES = {
    "fp16": (exllamav2.ExLlamaV2Cache, 2.0),
    "q8": (exllamav2.ExLlamaV2Cache_Q8, 1.0625),
    "q6": (exllamav2.ExLlamaV2Cache_Q6, 0.8125),
    "q4": (exllamav2.ExLlamaV2Cache_Q4, 0.5625),
}


def load_model(options: LoadOptions) -> LoadedModel:
    cache_type, gpu_split = _engine_arguments(options)
    cache_class, bytes_per_value = _CACHES[cache_type]
    checkpoint = Checkpoint(options)
    config = read_config(checkpoint)
    # Without paged attention the generator holds one job, in one page as long as the cache.
    paged = attn.has_flash_attn_with_paged and not config.no_flash_attn
    if not paged:
        log.warning("flash-attn is missing or cannot run this model, so requests run one at a time")

    values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    fit = partial(
        choose_sizes,
        options if paged else replace(options, max_concurrent=1),
        window=longest_context(config, checkpoint.config.get_text_config()),
        bytes_per_token=int(values * bytes_per_value),
        gpu=_GPU,
    )
    budget = sum(gpu_split) * 2**30 if gpu_split else free_gpu_memory()
    free_bytes = max(0, int(budget) - sum(path.stat().st_size for path in checkpoint.weights))
    with reading(checkpoint.name, "weights"):
        if gpu_split:
            model, sizes = _fit_split(config, gpu_split, fit, free_bytes)
            model.load(gpu_split)
            cache = cache_class(model, max_seq_len=_whole_pages(sizes.cache_tokens))
        else:
            sizes = fit(free_bytes=free_bytes)
            model = _build_model(config, sizes)
            cache = cache_class(model, max_seq_len=_whole_pages(sizes.cache_tokens), lazy=True)
            model.load_autosplit(cache)
        tokenizer = exllamav2.ExLlamaV2Tokenizer(config)
        # The generator looks up each token's text, and has none for a model's spare rows.
        pieces = tokenizer.get_id_to_piece_list()
        pieces += [""] * (config.vocab_size - len(pieces))
        generator = ExLlamaV2DynamicGenerator(
            model,
            cache,
            tokenizer,
            max_batch_size=sizes.slots,
            max_q_size=1,  # The generator drafts no tokens.
            max_sampling_threads=1,  # Our sampler runs on the engine thread.
            filter_background_eval=False,
            paged=paged,
        )
    log.info("ExLlamaV2: %s cache; %s", cache_type, sizes)
    info = checkpoint.info(
        context_length=sizes.context_length,
        max_concurrent=sizes.slots,
        # ExLlamaV2's prefill gives no logits.
        capabilities=TOKEN_CAPABILITIES - {Capability.PROMPT_LOGPROBS},
        device="cuda",
        quantization=checkpoint.quantization or "float16",
        versions={"exllamav2": exllamav2.__version__, "torch": str(torch.__version__)},
    )
    return LoadedModel(info, checkpoint.tokenizer(), GeneratorLoop(generator).warm_up())


def free_gpu_memory() -> int:
    return sum(torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count()))


def read_config(checkpoint: Checkpoint) -> Any:
    with reading(checkpoint.name, "configuration"):
        _check_architecture(checkpoint)
        if checkpoint.quantization_config and checkpoint.quantization not in ("exl2", "gptq"):
            what = f"{checkpoint.name} has the quant_method {checkpoint.quantization}"
            raise LoadError(f"{what}, which ExLlamaV2 does not apply; use --backend vllm")
        config = exllamav2.ExLlamaV2Config(str(checkpoint.folder))
    refuse_unread(checkpoint, filter(_FOREIGN_SCALE.search, config.tensor_file_map))
    config.arch_compat_overrides(quiet=True)
    # Without flash-attn it would use SDPA with no mask, so a prompt's tokens would see later ones.
    config.no_sdpa = True
    # ExLlamaV2 reads the keys that transformers 4 wrote. Given a configuration that version 5
    # saved, it would use a base of 10,000 and no scaling, in silence.
    rope = rope_of(checkpoint.config.get_text_config())
    config.rotary_embedding_base = float(rope.get("rope_theta", config.rotary_embedding_base))
    match rope.get("rope_type", "default"):
        case "linear":
            config.scale_pos_emb = rope["factor"]
        case "llama3":
            config.alt_rope_method = "llama3"
            for key in ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_WINDOW):
                setattr(config, f"l3_rope_{key}", rope[key])
        case "default" | "dynamic":  # Dynamic scaling starts only beyond the window.
            pass
        case other if not getattr(config, "alt_rope_method", None):
            hint = "move `rope_parameters` to `rope_scaling` in its config.json"
            raise LoadError(f"ExLlamaV2 would ignore the {other} scaling of this model; {hint}")
    return config


def _check_architecture(checkpoint: Checkpoint) -> None:
    """ExLlamaV2 takes any architecture that it does not know for Llama, and only prints that."""
    saved = json.loads((checkpoint.source.path / "config.json").read_bytes())
    [name, *_] = saved.get("architectures") or [checkpoint.config.model_type]
    with redirect_stdout(io.StringIO()):
        is_known = ExLlamaV2ArchParams(name, saved).arch_string == name
    # The first conversions of Llama spelled its name in another case.
    if not (is_known or name.lower() == "llamaforcausallm"):
        hint = "use --backend transformers or vllm"
        raise LoadError(f"ExLlamaV2 does not know {name}, which {checkpoint.name} is; {hint}")


def _build_model(config: Any, sizes: Sizes) -> Any:
    config.max_seq_len = _whole_pages(sizes.context_length)
    model = exllamav2.ExLlamaV2(config)
    mask_windows(model)
    return model


def _fit_split(
    config: Any, gpu_split: list[float], fit: Callable[..., Sizes], free_bytes: int
) -> tuple[Any, Sizes]:
    """Return a model and sizes with which each GPU's layers and their cache fit in its share.

    The library fills each GPU with weights alone, so a layer's cache is counted as its weights.
    What the GPUs lose to scratch space and to whole layers shows only then, so the sizes that the
    operator left open shrink until all fits.
    """
    sizes = fit(free_bytes=free_bytes)
    while True:
        model = _build_model(config, sizes)
        cache_bytes = _whole_pages(sizes.cache_tokens) * sizes.bytes_per_token
        for module in model.modules:
            if isinstance(getattr(module, "attn", module), attn.ExLlamaV2Attention):
                total = module.weight_footprint() + cache_bytes // config.num_hidden_layers
                module.weight_footprint = partial(int, total)
        with suppress(AssertionError):  # That is how the library says that the GPUs are full.
            model.set_device_map(gpu_split)
            return model, sizes
        tried = sizes
        while sizes == tried:
            try:
                sizes = fit(free_bytes=(free_bytes := int(free_bytes * _SHRINK)))
            except LoadError:
                what = f"the weights and a KV cache of {tried.cache_tokens} tokens"
                hint = "raise it, or lower --context-length or --cache-tokens"
                raise LoadError(f"--engine-arg gpu_split cannot hold {what}; {hint}") from None


def _engine_arguments(options: LoadOptions) -> tuple[str, list[float] | None]:
    arguments = dict(options.engine_args)
    cache_type = str(arguments.pop("cache_type", "fp16")).lower()
    split = arguments.pop("gpu_split", None)
    if arguments:
        name = next(iter(arguments))
        raise LoadError(
            f"--engine-arg {name} is not known to ExLlamaV2; use cache_type or gpu_split"
        )
    if cache_type not in _CACHES:
        raise LoadError(f"--engine-arg cache_type={cache_type}: use {', '.join(_CACHES)}")
    if split is None:
        return cache_type, None
    try:
        return cache_type, [float(size) for size in str(split).strip("[]").split(",")]
    except ValueError as error:
        raise LoadError("--engine-arg gpu_split takes GiB for each GPU, such as 20,24") from error


def _whole_pages(tokens: int) -> int:
    return -(-tokens // _PAGE_TOKENS) * _PAGE_TOKENS
