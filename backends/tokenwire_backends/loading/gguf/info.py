"""The fields of `ModelInfo` that a GGUF file's header gives, whichever engine serves it."""

from collections import Counter
from pathlib import Path
from typing import Any

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Bans
from tokenwire_backends.loading.fingerprint import fingerprint_files, fingerprint_tensors
from tokenwire_backends.loading.gguf.file import GgufFile, tensor_offsets

# These are llama.cpp's names for the values of `general.file_type`.
_FILE_TYPES = {
    0: "F32",
    1: "F16",
    32: "BF16",
    2: "Q4_0",
    3: "Q4_1",
    7: "Q8_0",
    8: "Q5_0",
    9: "Q5_1",
    10: "Q2_K_M",
    21: "Q2_K_S",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    18: "Q6_K",
    38: "MXFP4 MoE",
    39: "NVFP4",
    40: "Q1_0",
    41: "Q2_0",
    42: "F8_E4M3",
    19: "IQ2_XXS - 2.0625 bpw",
    20: "IQ2_XS - 2.3125 bpw",
    22: "IQ3_XS - 3.3 bpw",
    23: "IQ3_XXS - 3.0625 bpw",
    24: "IQ1_S - 1.5625 bpw",
    25: "IQ4_NL - 4.5 bpw",
    26: "IQ3_S - 3.4375 bpw",
    27: "IQ3_S mix - 3.66 bpw",
    28: "IQ2_S - 2.5 bpw",
    29: "IQ2_M - 2.7 bpw",
    30: "IQ4_XS - 4.25 bpw",
    31: "IQ1_M - 1.75 bpw",
    36: "TQ1_0 - 1.69 bpw ternary",
    37: "TQ2_0 - 2.06 bpw ternary",
}
# A file that states no type gets the one that goes with most of its tensors.
_FILE_TYPE_OF_TENSOR_TYPE = {
    1: 1,
    2: 2,
    3: 3,
    6: 8,
    7: 9,
    8: 7,
    10: 10,
    11: 12,
    12: 15,
    13: 17,
    14: 18,
    16: 19,
    17: 20,
    18: 23,
    19: 24,
    20: 25,
    21: 26,
    22: 28,
    23: 30,
    29: 31,
    30: 32,
    34: 36,
    35: 37,
    40: 39,
    41: 40,
    42: 41,
    43: 42,
}
_GUESSED = 1024  # This is a flag on a file's type.
_SAMPLING_OPTIONS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def describe(name: str, file: GgufFile, *extra_files: Path) -> dict[str, Any]:
    """Return the fields for a model that generates. `extra_files` also change its answers."""
    tokens = range(len(file.metadata.get("tokenizer.ggml.tokens", ())))
    suppressed = map(int, file.metadata.get("tokenizer.ggml.suppress_tokens", ()))
    return {
        "chat_template": file.metadata.get("tokenizer.chat_template") or None,
        "tool_template": file.metadata.get("tokenizer.chat_template.tool_use") or None,
        "sampling_defaults": _sampling_defaults(name, file),
        "bans": Bans(ids=frozenset(token for token in suppressed if token in tokens)),
        **identify(file, *extra_files),
    }


def identify(file: GgufFile, *extra_files: Path) -> dict[str, Any]:
    """Return the fields that every kind of model has."""

    def offsets(path: Path) -> list[int]:
        return file.tensor_offsets(path) if path in file.paths else tensor_offsets(path)

    paths = [*file.paths, *extra_files]
    return {
        "fingerprint": fingerprint_files(paths),
        "tensor_fingerprint": fingerprint_tensors(paths, offsets),
        "quantization": _quantization(file),
    }


def _quantization(file: GgufFile) -> str:
    if (file_type := file.metadata.get("general.file_type")) is None:
        counts = Counter(tensor.type_id for tensor in file.tensors.values())
        commonest = max(counts, key=counts.__getitem__, default=0)
        file_type = _FILE_TYPE_OF_TENSOR_TYPE.get(commonest, 0)
    return _FILE_TYPES.get(file_type & ~_GUESSED, "unknown, may not work")


def _sampling_defaults(name: str, file: GgufFile) -> dict[str, float]:
    """Honour or refuse each key of `general.sampling`. The result is keyed as `Sampling` is."""

    def setting(key: str) -> str:
        value = file.metadata.get(f"general.sampling.{key}", "")
        # Six decimals turn the nearest float32 back into the number that its author wrote.
        return f"{value:f}" if isinstance(value, float) else str(value)

    options = _SAMPLING_OPTIONS.items()
    defaults = {option: float(text) for key, option in options if (text := setting(key))}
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
