"""A model's `generation_config.json`, each key of which is honoured, inert or refused."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Bans
from tokenwire_backends.loading.sources import read_json

# The two additive penalties are not the library's, but models ship them for other servers.
_SAMPLING_KEYS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)
_STOPPING_KEYS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
_HONOURED = {
    *_SAMPLING_KEYS,
    *_STOPPING_KEYS,
    *("do_sample", "eos_token_id", "stop_strings"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
}
_INERT = {
    # The context, a call's deadline and its `n` take the place of these.
    *("max_length", "max_time", "num_return_sequences"),
    # These act only in a beam search, which is refused.
    *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "low_memory"),
    # These say how the library computes and reports the same tokens.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "renormalize_logits"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "remove_invalid_values", "use_mtp", "speculation_type"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("transformers_version", "_from_model_config"),
}
# These keys change nothing at these values, and any other key nothing while it is empty or 0.
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), (1,)),
    "encoder_repetition_penalty": (1,),
    "min_length": (0, 1),  # It counts the prompt, which is never empty.
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), ()),
}
# An old config.json spells out the library's own defaults, which are not the model's.
_LIBRARY_DEFAULTS = {"do_sample": False, "temperature": 1, "top_p": 1, "repetition_penalty": 1}


def read_generation_config(folder: Path) -> dict[str, Any]:
    """Return the keys that are set. As in transformers, `config.json` stands in for the file."""
    if (path := folder / "generation_config.json").exists():
        values = dict(read_json(path))
    else:
        # There, `top_k` may count experts, and the end of a turn may be in a nested configuration.
        others = ("top_k", "eos_token_id")
        saved = read_json(folder / "config.json").items()
        values = {k: v for k, v in saved if k not in others and v != _LIBRARY_DEFAULTS.get(k)}
    return {key: value for key, value in values.items() if value is not None}


class Decoding:
    """How a model is to be decoded, in the terms of `ModelInfo`."""

    def __init__(
        self, model: str, values: dict[str, Any], end_ids: frozenset[int], vocab_size: int
    ) -> None:
        """Raise if one of `values` would change the library's decoding and not ours."""
        self._model, self._values = model, values
        for key in sorted(values.keys() & vars(GenerationConfig()).keys() - _HONOURED - _INERT):
            if values[key] not in _NEUTRAL.get(key, (0, [], {})):
                hint = "to decode without it, serve a copy of the folder that lacks this key"
                what = f"{key}={values[key]!r}"
                raise LoadError(f"{model} sets {what}, which no engine applies; {hint}")
        self.sampling_defaults = {key: values[key] for key in _SAMPLING_KEYS if key in values}
        if values.get("do_sample") is False:
            self.sampling_defaults["temperature"] = 0
        self.stopping_defaults = {
            name: values[key] for key, name in _STOPPING_KEYS.items() if key in values
        }
        stops = values.get("stop_strings", [])
        self.stop_sequences = self._list(
            "stop_strings", [stops] if type(stops) is str else stops, str
        )
        listed = self._list("bad_words_ids", values.get("bad_words_ids", []), list)
        words = {self._list("bad_words_ids", word, int) for word in listed if word}
        # The library does not let a bad word ban the end of a turn.
        single = {word[0] for word in words if len(word) == 1} - end_ids
        always, first = (
            set(self._list(key, values.get(key, []), int))
            for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        # An id that the model lacks is never sampled anyway.
        known = range(vocab_size)
        self.bans = Bans(
            ids=frozenset(token for token in always | single if token in known),
            first_ids=frozenset(token for token in first if token in known),
            sequences=tuple(sorted(word for word in words if word[1:] and word[-1] in known)),
        )

    def _list(self, key: str, items: Any, kind: type) -> tuple[Any, ...]:
        if type(items) is not list or any(type(item) is not kind for item in items):
            hint = f"write {items!r} as a list of {kind.__name__}"
            raise LoadError(f"the {key} of {self._model} is malformed; {hint}")
        return tuple(items)
