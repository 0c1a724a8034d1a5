"""Check `--engine-arg`, and turn it into llama.cpp's parameters."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenwire_backends.errors import LoadError
from tokenwire_backends.llama_cpp.library import api, bind

_SCALARS = (ctypes.c_bool, ctypes.c_int32, ctypes.c_uint32, ctypes.c_size_t, ctypes.c_float)
# The scheduler depends on these parameters, so they may not change.
_OWN_FLAGS = {
    "n_ctx": "--cache-tokens",
    "n_seq_max": "--max-concurrent",
    "n_gpu_layers": "--gpu-layers",
    "n_batch": "n_ubatch",
    "n_outputs_max": "--max-concurrent",
    "kv_unified": "--cache-tokens",
}
_NO_GENERATION = ("vocab_only", "no_alloc", "embeddings", "ctx_type")
_CACHE_TYPES = ("f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_MOST_LAYERS = 999

_type_name = bind("ggml_type_name", ctypes.c_char_p, ctypes.c_int)


@dataclass(frozen=True)
class Arguments:
    """Fields of `llama_model_params` and of `llama_context_params`."""

    model: dict[str, Any] = field(default_factory=dict)
    context: dict[str, Any] = field(default_factory=dict)


def parse_arguments(given: Mapping[str, Any]) -> Arguments:
    arguments = Arguments()
    model, context = dict(api.llama_model_params._fields_), dict(api.llama_context_params._fields_)
    for name, value in given.items():
        if name in _OWN_FLAGS:
            raise LoadError(f"--engine-arg {name} is set by Tokenwire; use {_OWN_FLAGS[name]}")
        if name in _NO_GENERATION:
            raise LoadError(f"--engine-arg {name} would keep llama.cpp from generating; drop it")
        if name == "tensor_split":
            arguments.model[name] = _tensor_split(value)
        elif name == "n_cpu_moe":
            arguments.model["cpu_tensors"] = _experts(_scalar(name, value, ctypes.c_int32))
        elif model.get(name) in _SCALARS:
            arguments.model[name] = _scalar(name, value, model[name])
        elif context.get(name) in _SCALARS:
            arguments.context[name] = _scalar(name, value, context[name])
        else:
            hint = "use a number or flag of llama_model_params or llama_context_params"
            raise LoadError(f"--engine-arg {name} is not known to llama.cpp; {hint}")
    # llama.cpp ignores `main_gpu` while it splits the layers among all GPUs, as it does by default.
    if "main_gpu" in given and "tensor_split" not in given:
        arguments.model.setdefault("split_mode", api.LLAMA_SPLIT_MODE_NONE)
    return arguments


def _scalar(name: str, value: Any, c_type: Any) -> Any:
    if choices := _choices(name):
        number = choices.get(value.lower()) if isinstance(value, str) else value
        if not isinstance(number, int) or number not in choices.values():
            known = ", ".join(choices)
            raise LoadError(f"--engine-arg {name} must be one of {known}, not {value!r}")
        return number
    kind = type(c_type().value)
    if not isinstance(value, (int, float) if kind is float else int):
        raise LoadError(f"--engine-arg {name} must be of type {kind.__name__}, not {value!r}")
    if kind is int and c_type(value).value != value:
        raise LoadError(f"--engine-arg {name} is out of range at {value}")
    return value


def _choices(name: str) -> dict[str, int]:
    """Return the values of a parameter that is an enum, by their names."""
    if name in ("type_k", "type_v"):
        types = {_type_name(number).decode(): number for number in range(api.GGML_TYPE_COUNT)}
        return {each: types[each] for each in _CACHE_TYPES if each in types}
    if not name.endswith(("_type", "_mode")):
        return {}
    prefix = f"LLAMA_{name.upper()}_"
    constants = (each for each in vars(api) if each.startswith(prefix))
    return {each.removeprefix(prefix).lower(): getattr(api, each) for each in constants}


def _tensor_split(value: Any) -> Any:
    try:
        shares = [float(part) for part in str(value).strip("[]").split(",")]
    except ValueError:
        shares = []
    if not (len(shares) <= api.LLAMA_MAX_DEVICES and sum(shares) > 0 and min(shares) >= 0):
        hint = "give each GPU's share, such as 3,1"
        raise LoadError(f"--engine-arg tensor_split cannot be {value!r}; {hint}")
    return (ctypes.c_float * api.LLAMA_MAX_DEVICES)(*shares)


def _experts(layers: int) -> str:
    """Return a pattern for the experts of the first `layers` layers, or of all if it is -1."""
    if not -1 <= layers <= _MOST_LAYERS:
        raise LoadError(f"--engine-arg n_cpu_moe must be from -1 to {_MOST_LAYERS}, not {layers}")
    numbers = r"\d+" if layers == -1 else "|".join(map(str, range(layers)))
    return rf"blk\.({numbers}){_EXPERTS}" if layers else ""
