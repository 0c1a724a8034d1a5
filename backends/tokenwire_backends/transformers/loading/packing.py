"""Put a model's linear layers and experts on the CPU's kernels, one tensor at a time."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.nn.functional import embedding
from transformers.pytorch_utils import Conv1D

from tokenwire_backends.errors import LoadError, first_line
from tokenwire_backends.transformers.cpu import experts
from tokenwire_backends.transformers.cpu.linear import PackedLinear
from tokenwire_backends.transformers.cpu.matrices import Packer
from tokenwire_backends.transformers.cpu.memory import Arena
from tokenwire_backends.transformers.cpu.offload import OffloadingArena
from tokenwire_backends.transformers.loading.lazy import LazyWeights
from tokenwire_backends.transformers.loading.placement import Offloading
from tokenwire_backends.transformers.loading.quantized.matrix import QuantizedMatrix
from tokenwire_backends.transformers.patch import latent

log = logging.getLogger(__name__)


@torch.no_grad()
def pack_model(
    model: Any,
    lazy: LazyWeights,
    dtype: torch.dtype,
    quantize: str | None,
    offloading: Offloading | None,
) -> int:
    """Make the model compute in `dtype`, and return how many bytes of it are offloaded."""
    ordinary = torch.nn.Linear, Conv1D
    # A layer may have several names.
    linears: defaultdict[Any, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if type(module) in ordinary:
            linears[module].append(name)
    _dequantize_the_rest(model, linears, lazy)
    # A model's own code may use its table in any way, so only a need for memory is worth the risk.
    is_known = type(model).__module__.startswith("transformers.")
    tables = _token_tables(model) if is_known or quantize or offloading else []
    embedding = model.get_input_embeddings().weight
    large = {id(each.weight) for each in (*linears, *tables)}
    if not tables:
        large.discard(id(embedding))
    arena = Arena()
    if offloading:
        staying = sum(each.numel() for each in model.parameters() if id(each) not in large)
        if (room := offloading.cap_bytes - staying * dtype.itemsize) < 0:
            log.warning("the weights that cannot be offloaded pass the cap by %d MiB", -room >> 20)
        weights = sum(layer.weight.numel() for layer in linears)
        arena = OffloadingArena(offloading.folder, max(room, 0), weights)
    packer = Packer(quantize, arena, lazy.release)

    names = [name for name, module in model.named_modules() if experts.holds_experts(module)]
    for cause in set(filter(None, [_pack_experts(model, name, lazy, packer) for name in names])):
        log.warning("this model cannot take the compiled experts: %s", cause)
    # The rest leaves the checkpoint's file, where reading it could map released weights again.
    rest = [each for each in (*model.parameters(), *model.buffers()) if id(each) not in large]
    for tensor in rest:
        widens = dtype == torch.float32 and tensor.is_floating_point()
        tensor.data = tensor.data.to(dtype if widens else tensor.dtype, copy=True)
    for table in tables if dtype == torch.float32 else ():
        _widen_rows_in_use(table)

    _settle(model, linears)
    if not offloading:  # These copies would always be resident.
        _pack_heads(model, lazy, packer)
    while linears:
        names = linears.pop(layer := next(iter(linears)))
        weight, order = _weight_of(layer), None
        if isinstance(matrix := lazy.quantized(weight), QuantizedMatrix):
            weight, order = matrix, matrix.input_order
        try:
            packed = PackedLinear(weight, layer.bias, packer, dtype, input_order=order)
        except OSError as error:
            raise LoadError(f"cannot offload ({error}); set another --offload-folder") from error
        packed.tied_table = embedding.detach() if layer.weight is embedding else None
        for name in names:
            model.set_submodule(name, packed)
        lazy.release(layer.weight)
    if quantize and (floats := sum(each.numel() for each in rest)) > packer.weights:
        share = 100 * floats / (floats + packer.weights)
        log.warning("%d%% of the weights are not in ordinary linear layers, and stay floats", share)
    return arena.offloaded_bytes


def _dequantize_the_rest(model: Any, linears: Collection[Any], lazy: LazyWeights) -> None:
    """Give floats to the quantized modules that no kernel replaces, such as an embedding."""
    for module in model.modules():
        if not (module in linears or experts.holds_experts(module)):
            for each in module.parameters(recurse=False):
                each.data = lazy.floats(each.data)
    if count := lazy.dequantized_weights:
        log.warning("%d quantized weights fit no kernel as they are, and become floats", count)


def _token_tables(model: Any) -> list[Any]:
    """Return the input embedding, and any as large, such as Gemma's for each layer."""
    first = model.get_input_embeddings()
    alike = (each for each in model.modules() if type(each) is type(first))
    return [each for each in alike if each.weight.numel() >= first.weight.numel()]


def _settle(model: Any, linears: Collection[Any]) -> None:
    """Run the model once, since it may change its weights then, as RWKV does to rescale them.

    The layers are about to be replaced, so they give zeros instead of reading their weights.
    """
    for layer in linears:
        width = len(_weight_of(layer))
        layer.forward = lambda rows, width=width: rows.new_zeros(*rows.shape[:-1], width)
    with suppress(RuntimeError):  # Mamba multiplies by a weight itself, which may have 16 bits.
        model(input_ids=torch.tensor([[0]]))
    for layer in linears:
        del layer.forward


def _pack_experts(model: Any, name: str, lazy: LazyWeights, packer: Packer) -> str | None:
    """Replace a module of experts, or give it its own weights and return why it must stay."""
    module = model.get_submodule(name)
    parameters = dict(module.named_parameters(recurse=False))
    readers = {own: lazy.reader(f"{name}.{own}", each) for own, each in parameters.items()}
    try:
        model.set_submodule(name, experts.PackedExperts(module, readers, packer))
    except (LoadError, MemoryError, OSError):
        raise
    except Exception as error:
        for own, each in parameters.items():
            each.data = experts.stacked(module, readers[own], range(len(each))).to(each.dtype)
        return first_line(error)
    lazy.release(*parameters.values())
    if not hasattr(module, "has_gate"):
        block = model.get_submodule(name.rpartition(".")[0])
        block.forward = partial(experts.run_llama_4_block, block)
    return None


def _pack_heads(model: Any, lazy: LazyWeights, packer: Packer) -> None:
    """Pack the products of absorbed latent attention. Quantized blocks cannot be transposed."""
    for layer in latent.latent_layers(model).values():
        if latent.has_plain_weights(layer) and not lazy.quantized(layer.kv_b_proj.weight):
            weights = latent.head_weights(layer)
            layer.head_products = [experts.head_product(each, packer) for each in weights]


def _weight_of(layer: Any) -> Any:
    """Return the weight as [out, in]."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _widen_rows_in_use(module: Any) -> None:
    """Leave a table in the checkpoint's file, so that only the rows in use are resident."""
    table = module.weight.detach()
    del module.weight
    module.weight = table
    # The library reads a model's type from its first parameter, and some have none left.
    module.type_marker = torch.nn.Parameter(torch.empty(0))
    if type(module) is torch.nn.Embedding:
        module.register_forward_hook(lambda _, __, output: output.float())
    else:
        module.forward = partial(_embed_in_float32, module, module.forward)


def _embed_in_float32(module: Any, forward: Callable[..., Any], ids: torch.Tensor) -> Any:
    """Run an embedding that computes, as Gemma's does, on a widened copy of the rows in use."""
    table, padding = module.weight, module.padding_idx
    module.weight, module.padding_idx = embedding(ids.flatten(), table).float(), None
    try:
        return forward(torch.arange(ids.numel()).view_as(ids))
    finally:
        module.weight, module.padding_idx = table, padding
