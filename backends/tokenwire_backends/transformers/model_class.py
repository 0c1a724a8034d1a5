"""Choose the library's class for a checkpoint, and keep only the parts that are served."""

from typing import Any

import transformers

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.checkpoint import SERVABLE, Checkpoint

_GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def choose_model_class(checkpoint: Checkpoint) -> Any:
    """Return the auto class that loads the checkpoint. Raise unless we can serve it."""
    config = checkpoint.config
    if pooling := checkpoint.pooling:
        if not pooling.modes:
            return transformers.AutoModelForSequenceClassification
        has_decoder = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        return transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel
    heads = config.architectures or []
    if not config.is_encoder_decoder:
        if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
            return transformers.AutoModelForCausalLM
        if all(head.endswith(_GENERATING_HEADS) for head in heads):
            if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                return transformers.AutoModelForCausalLM
            if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                return transformers.AutoModelForImageTextToText
    kind = "an encoder-decoder" if config.is_encoder_decoder else "not a causal"
    what = f"{kind} model ({', '.join(heads) or config.model_type})"
    raise LoadError(f"{checkpoint.name} is {what}; {SERVABLE}")


def drop_pooler(model: Any) -> tuple[str, ...]:
    """Free a base model's own pooler, which no embedding reads. Return its weights' prefix."""
    if getattr(model, "pooler", None) is not None:
        model.pooler = None
    return ("pooler.",)


def drop_encoders(model: Any) -> tuple[str, ...]:
    """Free the vision and audio towers, and return the prefixes of their weights' names."""
    configs = (getattr(model.config, name, None) for name in ("vision_config", "audio_config"))
    kinds = tuple(type(config) for config in configs if config is not None)
    prefixes: tuple[str, ...] = ()
    for name, module in list(model.named_modules()):
        is_tower = isinstance(module, transformers.PreTrainedModel) and type(module.config) in kinds
        if is_tower and not name.startswith(prefixes):
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, None)
            prefixes += (f"{name}.",)
    return prefixes
