"""Find the tensors of a GGUF file that hold each parameter of its transformers model."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import gguf

from tokenwire_backends.loading.gguf.file import TENSOR_TYPES, GgufFile, GgufTensor
from tokenwire_backends.transformers.gguf.rope import DIVISORS, LONG_ROPE

Shape: TypeAlias = tuple[int, ...]

# The `gguf` package lacks the parameters whose names end so, or gives them no suffix.
_NAMES = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "expert_bias": "exp_probs_b.bias",
    "dt_bias": "ssm_dt.bias",
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    **{f"nextn.{name}.weight": f"nextn.{name}.weight" for name in ("eh_proj", "enorm", "hnorm")},
}
# A file may have the whole where the model has its parts, or equal parts where it has the whole.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"ffn_gate_up{end}": (f"ffn_gate{end}", f"ffn_up{end}") for end in ("", "_exps", "_shexp")},
}
_ARCHITECTURES = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}


class Source(NamedTuple):
    kind: str  # This is the tensor's name without its block and suffix, such as `attn_q`.
    parts: tuple[GgufTensor, ...]  # Their rows follow one another, within each expert.


def find_sources(
    file: GgufFile, config: Any, shapes: Mapping[str, Shape], optional: Collection[str]
) -> dict[str, Source]:
    """Return the source of each parameter in `shapes`, where a matrix is [out, in].

    Raise `NotImplementedError` unless the parameters and the file's tensors match exactly.
    """
    names = _names_in_file(file, config, shapes)
    finder = _Finder(file, {names[each]: shape for each, shape in shapes.items()})
    sources = {}
    for parameter, name in names.items():
        if parts := finder.find(name):
            sources[parameter] = Source(_kind(name), parts)
        elif parameter not in optional:
            raise NotImplementedError(f"it lacks the tensor {name or f'for {parameter}'}")
    for name in sorted(file.tensors.keys() - finder.used):
        if not _is_spare(name, file, config):
            raise NotImplementedError(f"it has the tensor {name}, which is not known")
    return sources


def _names_in_file(file: GgufFile, config: Any, parameters: Collection[str]) -> dict[str, str]:
    """Return each parameter's name in the file, which is empty if it has none."""
    known = gguf.get_tensor_name_map(_ARCHITECTURES[file.architecture], config.num_hidden_layers)
    output = "token_embd" if config.tie_word_embeddings else "output"
    outer = {"lm_head.weight": f"{output}.weight", "lm_head.bias": "output.bias"}
    outer[DIVISORS] = DIVISORS

    def name_of(parameter: str) -> str:
        for ending, name in _NAMES.items():
            if parameter.endswith(f".{ending}"):
                return f"blk.{parameter.split('.')[2]}.{name}"
        return outer.get(parameter) or known.get_name(parameter, (".weight", ".bias")) or ""

    # A shared expert with no others beside it is stored as an ordinary feed-forward layer.
    dropped = "" if file.setting("expert_count") else "_shexp"
    return {each: name_of(each).replace(dropped, "") for each in parameters}


def _kind(name: str) -> str:
    return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)


def _is_spare(name: str, file: GgufFile, config: Any) -> bool:
    """Return whether a tensor is in the configuration, or llama.cpp does not compute with it."""
    if not (block := re.match(r"blk\.(\d+)\.", name)):
        return name in LONG_ROPE.values() and config.rope_parameters.get("rope_type") == "longrope"
    first_unused = config.num_hidden_layers
    if _kind(name) in ("attn_k", "attn_v", "attn_k_norm"):
        first_unused -= getattr(config, "num_kv_shared_layers", 0)
    return first_unused <= int(block[1]) < int(file.setting("block_count"))


class _Finder:
    def __init__(self, file: GgufFile, shapes: Mapping[str, Shape]) -> None:
        self._tensors, self._shapes, self.used = file.tensors, shapes, set[str]()

    def find(self, name: str) -> tuple[GgufTensor, ...]:
        """Return the tensor itself, its parts, its rows of a larger tensor, or nothing."""
        kind, shape = _kind(name), self._shapes[name]
        if name in self._tensors:
            return (self._take(name, shape),)
        parts = [name.replace(kind, part) for part in _FUSED.get(kind, ())]
        if parts and all(part in self._tensors for part in parts):
            axis = int(kind.endswith("_exps"))
            share = (*shape[:axis], shape[axis] // len(parts), *shape[axis + 1 :])
            return tuple(self._take(part, share) for part in parts)
        for whole, kinds in _FUSED.items():
            if kind in kinds and name.replace(kind, whole) in self._tensors:
                parts = [name.replace(kind, part) for part in kinds]
                return (self._take_rows(name.replace(kind, whole), parts, name),)
        return ()

    def _take_rows(self, whole: str, parts: list[str], name: str) -> GgufTensor:
        shape, rows = self._shapes[name], [self._shapes.get(part, (0,))[0] for part in parts]
        tensor = self._take(whole, (sum(rows), *shape[1:]))
        size = tensor.out_features * tensor.row_bytes // sum(rows)
        offset = tensor.offset + sum(rows[: parts.index(name)]) * size
        return replace(tensor, offset=offset, shape=shape)

    def _take(self, name: str, shape: Shape) -> GgufTensor:
        tensor = self._tensors[name]
        if tensor.type_id not in TENSOR_TYPES:
            raise NotImplementedError(f"its tensor {name} has a type that has no kernel")
        # The converter adds and drops axes of length 1, and folds Mamba's norm by its groups.
        stored, wanted = ([n for n in each if n != 1] for each in (tensor.shape, shape))
        if wanted != ([math.prod(stored)] if _kind(name) == "ssm_norm" else stored):
            found = f"its tensor {name} has the shape {list(tensor.shape)}"
            raise NotImplementedError(f"{found}, and not {list(shape)}")
        self.used.add(name)
        return tensor
