"""Load a checkpoint through transformers, and refuse one that it would load wrongly."""

import copy
import re
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.checkpoint import Checkpoint, reading
from tokenwire_backends.loading.tensors import refuse_unread
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.transformers.loading.model_class import (
    choose_model_class,
    drop_pooler,
    drop_towers,
    tower_prefixes,
)
from tokenwire_backends.transformers.loading.rope import ROPE_ARGUMENTS

# A checkpoint that embeds or reranks may keep the heads and the decoder that it was trained with.
_POOLING_HEADS = re.compile(
    r"^(\w+\.)?(pooler|cls|lm_head|head|decoder|classifier|embed_out|vocab_\w+|\w+_predictions)\."
)
# The server must know where the model is and what it computes in, so these are not passed through.
_ARGUMENTS_WITH_FLAGS = {
    "device_map": "--device, and --max-memory to offload",
    "max_memory": "--max-memory",
    "offload_folder": "--offload-folder",
    "dtype": "--dtype",
    "torch_dtype": "--dtype",
    "trust_remote_code": "--trust-remote-code",
}


def load_weights(
    checkpoint: Checkpoint,
    options: LoadOptions,
    dtype: torch.dtype | str,
    *,
    as_floats: bool = False,
    **arguments: Any,
) -> Any:
    """With `as_floats`, the library is not told that the checkpoint is quantized."""
    model_class = choose_model_class(checkpoint)
    for name in options.engine_args:
        if flag := _ARGUMENTS_WITH_FLAGS.get(name):
            raise LoadError(f"--engine-arg {name} is set by the server; use {flag}")
    _check_quantization(checkpoint)
    passed = {name: v for name, v in options.engine_args.items() if name not in ROPE_ARGUMENTS}
    # In some releases SDPA ignores a soft cap, and the plain forward pass would be the wrong one.
    if getattr(checkpoint.config.get_text_config(), "attn_logit_softcapping", None):
        arguments["attn_implementation"] = "eager"
    # The library's bar and report would bury the one line that we give for a bad file.
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with reading(checkpoint.name, "weights"):
        loaded: Any = model_class.from_pretrained(
            checkpoint.folder,
            config=_unquantized(checkpoint.config) if as_floats else checkpoint.config,
            dtype=dtype,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
            **{**arguments, **passed},
        )
    model, report = loaded
    dropped = drop_towers(model, "audio_config")
    # A fine-tune of the text model may have kept the configuration of a tower, and not its weights.
    vision = tower_prefixes(model, "vision_config")
    if not checkpoint.image_processing or any(k.startswith(vision) for k in report["missing_keys"]):
        dropped += drop_towers(model, "vision_config")
    if checkpoint.pooling and checkpoint.pooling.modes:
        dropped += drop_pooler(model)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(dropped)):
        # The library would fill them with random numbers and carry on.
        what = f"{len(missing)} of its weights, such as {missing[0]}"
        hint = "download or save it again"
        if not checkpoint.quantization and (
            own := next(checkpoint.folder.glob("quant*_config.json"), None)
        ):
            hint = f"copy {own.name} into config.json as quantization_config, with a quant_method"
        raise LoadError(f"{checkpoint.name} lacks {what}; {hint}")
    unread = (key for key in report["unexpected_keys"] if not key.startswith(dropped))
    if checkpoint.pooling:
        unread = (key for key in unread if not _POOLING_HEADS.search(key))
    refuse_unread(checkpoint, unread)
    return model.eval()


def _unquantized(config: Any) -> Any:
    config = copy.deepcopy(config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return config


def _check_quantization(checkpoint: Checkpoint) -> None:
    """The library only warns of a method that it does not know, and reads the weights as floats."""
    config = checkpoint.quantization_config
    is_bitsandbytes = config.get("load_in_8bit") or config.get("load_in_4bit")
    if config and not (
        is_bitsandbytes or checkpoint.quantization in AUTO_QUANTIZATION_CONFIG_MAPPING
    ):
        method = checkpoint.quantization or "a quantization_config with no quant_method"
        what = f"{checkpoint.name} is quantized by {method}, which transformers does not apply"
        raise LoadError(f"{what}; use --backend vllm")
