"""Choose the library's class for a checkpoint, and keep only the parts that are served."""

from typing import Any

import transformers

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.checkpoint import SERVABLE, Checkpoint
from tokenwire_backends.loading.pooling_keys import TASKS

_GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def choose_model_class(checkpoint: Checkpoint) -> Any:
    """Return the auto class that loads the checkpoint. Raise unless we can serve it."""
    config = checkpoint.config
    if pooling := checkpoint.pooling:
        if not pooling.modes:
            return getattr(transformers, TASKS[pooling.task].auto_class)
        has_decoder = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        return transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel
    heads = config.architectures or []
    if not config.is_encoder_decoder:
        if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
            return transformers.AutoModelForCausalLM
        if all(head.endswith(_GENERATING_HEADS) for head in heads):
            is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            if sees and (checkpoint.image_processing or not is_causal):
                return transformers.AutoModelForImageTextToText
            if is_causal:
                return transformers.AutoModelForCausalLM
    kind = "an encoder-decoder" if config.is_encoder_decoder else "not a causal"
    what = f"{kind} model ({', '.join(heads) or config.model_type})"
    raise LoadError(f"{checkpoint.name} is {what}; {SERVABLE}")


def drop_pooler(model: Any) -> tuple[str, ...]:
    """Free a base model's own pooler, which no embedding reads. Return its weights' prefix."""
    if getattr(model, "pooler", None) is not None:
        model.pooler = None
    return ("pooler.",)


def towers(model: Any, config_name: str) -> dict[str, Any]:
    """Return the encoders that `vision_config` or `audio_config` describes, by their names."""
    kind, found = type(getattr(model.config, config_name, None)), dict[str, Any]()
    for name, module in model.named_modules():
        is_tower = isinstance(module, transformers.PreTrainedModel) and type(module.config) is kind
        if is_tower and not name.startswith(tuple(f"{outer}." for outer in found)):
            found[name] = module
    return found


def tower_prefixes(model: Any, config_name: str) -> tuple[str, ...]:
    """Return what the names of these encoders' layers and weights start with."""
    return tuple(f"{name}." for name in towers(model, config_name))


def drop_towers(model: Any, config_name: str) -> tuple[str, ...]:
    """Free these encoders, and return their prefixes."""
    prefixes = tower_prefixes(model, config_name)
    for prefix in prefixes:
        parent, _, child = prefix.removesuffix(".").rpartition(".")
        setattr(model.get_submodule(parent), child, None)
    return prefixes
