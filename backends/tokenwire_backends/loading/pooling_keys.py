"""Every key that sentence-transformers' files may hold. Any other key or value is refused."""

from collections.abc import Mapping
from itertools import permutations
from typing import Any, NamedTuple, TypeAlias

from tokenwire_backends.errors import LoadError

# A key maps to the values that are served, to the keys of its own object, or to `...` for any.
Keys: TypeAlias = Mapping[str, Any]


class Task(NamedTuple):
    auto_class: str
    output: str  # This is the field of the model's output that is read.
    feature: str  # The next module knows it by this name.


def _any_value(*keys: str) -> Keys:
    return dict.fromkeys(keys, ...)


# An older file has a switch for each mode. Several modes are concatenated in this order.
MODE_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
TASKS = {
    "feature-extraction": Task("AutoModel", "last_hidden_state", "token_embeddings"),
    "sequence-classification": Task("AutoModelForSequenceClassification", "logits", "scores"),
    "text-generation": Task("AutoModelForCausalLM", "logits", "causal_logits"),
}
# These say where the files are and how to compute, which the server's own flags decide.
INERT_LOADING_KEYS = _any_value(
    *("subfolder", "token", "cache_dir", "revision", "local_files_only", "trust_remote_code"),
    *("dtype", "torch_dtype", "attn_implementation", "device_map", "use_cache"),
)
# These arguments of `apply_chat_template` are not variables of the template.
TEMPLATE_ARGUMENTS: Keys = {
    **_any_value("chat_template", "add_generation_prompt", "restore_suffix", "max_length"),
    **_any_value("padding", "return_tensors"),
    "truncation": (True, "longest_first"),
    **dict.fromkeys(("continue_final_message", "sanitize_control_tokens"), (False, None)),
}
_TOKENIZING: Keys = {
    **_any_value("max_length", "padding", "padding_side", "pad_to_multiple_of", "logits_to_keep"),
    "truncation": (True, "longest_first"),
}

MODEL_KEYS: Keys = {
    "model_type": ("SentenceTransformer", "CrossEncoder"),
    **_any_value("prompts", "default_prompt_name", "truncate_dim", "activation_fn", "requirements"),
    # These change no output in float32.
    **_any_value("__version__", "similarity_fn_name", "keep_in_fp32_modules"),
}
_FEATURE_NAMES = _any_value("module_input_name", "module_output_name")
MODULE_KEYS: Mapping[str, Keys] = {
    "Pooling": _any_value(
        *("pooling_mode", *MODE_SWITCHES.values(), "include_prompt"),
        *("embedding_dimension", "word_embedding_dimension"),
    ),
    "Dense": {
        **_any_value("in_features", "out_features", "bias", "activation_function"),
        **_FEATURE_NAMES,
        "use_residual": (False,),
    },
    "Normalize": _FEATURE_NAMES,
    "LogitScore": _any_value("true_token_id", "false_token_id", "module_input_name"),
}


def transformer_keys(task: str) -> Keys:
    """Return the keys of the first module's file."""
    _, output, feature = TASKS[task]
    call = {"method": ("forward",), "method_output_name": (output,)}
    media = ("image", "audio", "video")  # No request holds these, alone or in a mixture.
    mixtures = (each for size in (2, 3, 4) for each in permutations((*media, "text"), size))
    return {
        **_any_value("transformer_task", "max_seq_length", "do_lower_case", "config_kwargs"),
        **_any_value("unpad_inputs", "backend"),  # These change no output.
        "module_output_name": (feature,),
        "modality_config": {
            "text": call,
            "message": {**call, "format": ("flat", "structured", "auto")},
            **_any_value(*media, *("+".join(each) for each in mixtures)),
        },
        "model_kwargs": INERT_LOADING_KEYS,
        "processor_kwargs": {
            **INERT_LOADING_KEYS,
            **_any_value("model_max_length", "truncation_side", "padding_side"),
        },
        "processing_kwargs": {
            **dict.fromkeys(("common", "text"), _TOKENIZING),
            **_any_value("chat_template", *media),
        },
        **dict.fromkeys(("query_length", "document_length", "query_expansion"), (None,)),
        "tokenizer_name_or_path": (None,),
    }


def check_keys(where: str, found: Mapping[str, Any], known: Keys, prefix: str = "") -> None:
    """Raise for a key or a value that is not served. `where` names the file."""
    for key, value in found.items():
        served = known.get(key, ())
        if isinstance(served, Mapping):
            check_keys(where, value or {}, served, f"{prefix}{key}.")
        elif served is not ... and value not in served:
            what = f"{where} sets {prefix}{key} to {value!r}, which is not supported"
            raise LoadError(f"{what}; serve another model, or remove it if it changes no output")
