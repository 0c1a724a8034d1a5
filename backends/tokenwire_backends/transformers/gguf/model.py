"""Build the transformers model of a GGUF file, whose matrices stay in the file's own blocks."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

from tokenwire_backends.errors import first_line
from tokenwire_backends.loading.gguf.file import GgufFile, GgufTensor
from tokenwire_backends.transformers.cpu.embedding import StoredTable, dequantized
from tokenwire_backends.transformers.cpu.experts import PackedExperts, holds_experts
from tokenwire_backends.transformers.cpu.linear import PackedLinear
from tokenwire_backends.transformers.cpu.matrices import Packer
from tokenwire_backends.transformers.cpu.stored import Stacked, Stored
from tokenwire_backends.transformers.gguf.architectures import ARCHITECTURES
from tokenwire_backends.transformers.gguf.header import Header
from tokenwire_backends.transformers.gguf.rope import DIVISORS
from tokenwire_backends.transformers.gguf.sources import Shape, find_sources
from tokenwire_backends.transformers.prediction import add_join, layer_config

# Gemma 4 divides by 1e30 to stop a rotation, and such small numbers would slow a CPU down.
_STOPPING_DIVISOR = 1e20
_OUTPUT_NORM = "output_norm.weight"


def read_config(file: GgufFile) -> PretrainedConfig:
    """Raise `NotImplementedError`, with a clause that says why, if the header cannot be served."""
    if file.architecture not in ARCHITECTURES:
        raise NotImplementedError(f"it has the architecture {file.architecture}")
    header = Header(file)
    with _refusing_bad_settings():
        settings = ARCHITECTURES[file.architecture].read_settings(header)
        header.refuse_unread()
        config: PretrainedConfig = AutoConfig.for_model(**settings)
    return config


def load_model(file: GgufFile, config: PretrainedConfig, packer: Packer) -> PreTrainedModel:
    """Raise `NotImplementedError` if the file's tensors are not those of the model."""
    return _fill(_outline(config), file, packer)


def load_prediction_layer(file: GgufFile, config: PretrainedConfig, packer: Packer) -> Any:
    """Read the block after the model's last as a model of one layer, with no vocabulary."""
    layer: Any = _outline(layer_config(config))
    layer.lm_head = layer.model.embed_tokens = None
    with torch.device("meta"):
        add_join(layer)
    own, block = copy.copy(file), f"blk.{config.num_hidden_layers}."
    tensors = {n.removeprefix(block): t for n, t in file.tensors.items() if n.startswith(block)}
    norm = tensors.pop("nextn.shared_head_norm.weight", file.tensors[_OUTPUT_NORM])
    own.tensors = {f"blk.0.{name}": each for name, each in tensors.items()} | {_OUTPUT_NORM: norm}
    return _fill(layer, own, packer)


def _outline(config: PretrainedConfig) -> PreTrainedModel:
    with _refusing_bad_settings():
        with torch.device("meta"):
            model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        decoder: Any = model.model
        if decoder.rotary_emb is not None:
            decoder.rotary_emb = type(decoder.rotary_emb)(config)
    return model


@torch.no_grad()
def _fill(model: PreTrainedModel, file: GgufFile, packer: Packer) -> PreTrainedModel:
    weights = _Weights(file, model)
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(name, weights.linear(name, packer))
        elif isinstance(module, torch.nn.Embedding):
            model.set_submodule(name, weights.embedding(name, module))
        elif holds_experts(module):
            model.set_submodule(name, weights.experts(name, module, packer))
        else:
            weights.fill(name, module, _own_shapes(module))
    weights.divide_frequencies()
    model.eval().requires_grad_(False)
    return model


@contextmanager
def _refusing_bad_settings() -> Iterator[None]:
    """A header may hold any value under any key, and the library has many kinds of error."""
    try:
        yield
    except (NotImplementedError, MemoryError, OSError):
        raise
    except Exception as error:
        raise NotImplementedError(f"its settings are not valid ({first_line(error)})") from error


def _own_shapes(module: Any) -> dict[str, Shape]:
    """Return the shapes of what a checkpoint holds for the module, without its children."""
    return {
        name: tuple(each.shape) for name, each in module.state_dict().items() if "." not in name
    }


class _Embedding(torch.nn.Module):
    def __init__(self, table: StoredTable, scale: float) -> None:
        super().__init__()
        self._table, self._scale = table, scale

    def forward(self, ids: Tensor) -> Tensor:
        rows: Tensor = self._table(ids)
        return rows if self._scale == 1 else rows * self._scale


class _Weights:
    """A file's tensors as a model's modules need them. All are checked before any is read."""

    def __init__(self, file: GgufFile, model: Any) -> None:
        self._architecture = ARCHITECTURES[file.architecture]
        self._orders = self._architecture.find_orders(model.config)
        shapes, optional = dict[str, Shape](), {DIVISORS}
        for name, module in model.named_modules():
            own = _own_shapes(module)
            if isinstance(module, torch.nn.Linear):  # The file decides whether it has a bias.
                own["bias"] = (module.out_features,)
                optional.add(f"{name}.bias")
            elif holds_experts(module) and module.is_transposed:
                own = {key: (count, *rest[::-1]) for key, (count, *rest) in own.items()}
            shapes |= {f"{name}.{key}": shape for key, shape in own.items()}
        self._frequencies: Tensor | None = None
        if buffer := self._architecture.divided_buffer:
            self._frequencies = getattr(model.model.rotary_emb, buffer)
            shapes[DIVISORS] = tuple(self._frequencies.shape)
        self._shapes, self._sources = shapes, find_sources(file, model.config, shapes, optional)

    def linear(self, name: str, packer: Packer) -> PackedLinear:
        bias = self._values(f"{name}.bias") if f"{name}.bias" in self._sources else None
        columns = self._orders.columns.get(self._sources[f"{name}.weight"].kind)
        order = None if columns is None else torch.from_numpy(columns)
        return PackedLinear(self._matrix(f"{name}.weight"), bias, packer, input_order=order)

    def embedding(self, name: str, module: Any) -> _Embedding:
        (tensor,) = self._sources[f"{name}.weight"].parts
        return _Embedding(StoredTable(tensor), getattr(module, "scalar_embed_scale", 1))

    def experts(self, name: str, module: Any, packer: Packer) -> PackedExperts:
        shapes = _own_shapes(module)
        biases = [key for key in shapes if key.endswith("_bias")]
        self.fill(name, module, biases)
        readers: dict[str, Callable[[int], Any]] = {
            key: getattr(module, key).__getitem__
            if key in biases
            else partial(self._matrix, f"{name}.{key}")
            for key in shapes
        }
        return PackedExperts(module, readers, packer)

    def fill(self, name: str, module: Any, keys: Iterable[str]) -> None:
        """Give the module these small tensors in float32."""
        values = {key: self._values(f"{name}.{key}") for key in keys}
        if values:
            module.load_state_dict(values, strict=False, assign=True)

    def divide_frequencies(self) -> None:
        if self._frequencies is not None and DIVISORS in self._sources:
            divisors = self._values(DIVISORS)
            self._frequencies.div_(divisors).masked_fill_(divisors > _STOPPING_DIVISOR, 0)

    def _matrix(self, name: str, expert: int | None = None) -> Stored:
        kind, whole = self._sources[name]
        parts: tuple[GgufTensor, ...] = whole if expert is None else tuple(p[expert] for p in whole)
        order = self._orders.rows.get(kind)
        return parts[0] if len(parts) == 1 and order is None else Stacked(parts, order)

    def _values(self, name: str) -> Tensor:
        (kind, parts), shape = self._sources[name], self._shapes[name]
        # The parts of a small tensor are those of the experts' biases, which are [expert, out].
        values = torch.cat([dequantized(part) for part in parts], dim=1).reshape(shape)
        if (order := self._orders.rows.get(kind)) is not None:
            values = values.index_select(int(kind.endswith("_exps")), torch.from_numpy(order))
        if kind == "ssm_a":  # The file has the rate of decay, and the model its logarithm.
            return values.neg().log()
        is_shifted = self._architecture.shifts_norms and kind.endswith("norm")
        return values - 1 if is_shifted and kind != "ssm_norm" else values
