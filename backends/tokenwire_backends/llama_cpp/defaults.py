"""The settings under `general.sampling` in a GGUF file, each of which is honoured or refused."""

from tokenwire_backends.errors import LoadError
from tokenwire_backends.llama_cpp.bindings import Model

_OPTIONS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def sampling_defaults(name: str, model: Model) -> dict[str, float]:
    """Return the file's defaults, by the field names of `Sampling`."""

    def setting(key: str) -> str | None:
        return model.metadata(f"general.sampling.{key}")

    defaults = {option: float(text) for key, option in _OPTIONS.items() if (text := setting(key))}
    penalizes = defaults.get("repetition_penalty", 1) != 1
    # The other keys tune one of these.
    for key, is_set in {
        "sequence": setting("sequence"),
        "mirostat": float(setting("mirostat") or 0),
        "xtc_probability": float(setting("xtc_probability") or 0),
        "penalty_last_n": penalizes and float(setting("penalty_last_n") or -1) != -1,
    }.items():
        if is_set:
            what = f"general.sampling.{key}={setting(key)}"
            hint = "to decode without it, remove the key with gguf-new-metadata"
            raise LoadError(f"{name} sets {what}, which no engine applies; {hint}")
    return defaults
