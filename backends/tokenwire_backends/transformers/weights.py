"""Load a model's weights, and prepack or quantize its linear layers one at a time."""

import ctypes
import logging
import mmap
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import psutil
import torch
import transformers
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from tokenwire_backends.errors import LoadError, first_line
from tokenwire_backends.loading.checkpoint import Checkpoint, reading
from tokenwire_backends.loading.tensors import refuse_unread
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.transformers.cpu.experts import holds_experts, prepack_experts
from tokenwire_backends.transformers.cpu.library import Library
from tokenwire_backends.transformers.cpu.linear import NativeLinear
from tokenwire_backends.transformers.cpu.memory import Arena
from tokenwire_backends.transformers.cpu.offload import OffloadingArena
from tokenwire_backends.transformers.linear import OneDnnLinear, PrepackedLinear, TorchInt8Linear
from tokenwire_backends.transformers.model_class import (
    choose_model_class,
    drop_pooler,
    drop_towers,
    tower_prefixes,
)
from tokenwire_backends.transformers.placement import Offloading, placement_arguments
from tokenwire_backends.transformers.rope import ROPE_ARGUMENTS

log = logging.getLogger(__name__)

_Packer: TypeAlias = Callable[[torch.Tensor, torch.Tensor | None, torch.dtype], PrepackedLinear]

_ORDINARY = (torch.nn.Linear, Conv1D)
# A checkpoint that embeds or reranks may keep the heads and the decoder that it was trained with.
_POOLING_HEADS = re.compile(
    r"^(\w+\.)?(pooler|cls|lm_head|head|decoder|classifier|embed_out|vocab_\w+|\w+_predictions)\."
)
# The server must know where the model is and what it computes in, so these are not passed through.
_ARGUMENTS_WITH_FLAGS = {
    "device_map": "--device, and --max-memory to offload",
    "max_memory": "--max-memory",
    "offload_folder": "--offload-folder",
    "dtype": "--dtype",
    "torch_dtype": "--dtype",
    "trust_remote_code": "--trust-remote-code",
}


def load_weights(
    checkpoint: Checkpoint,
    options: LoadOptions,
    dtype: torch.dtype | str,
    device: torch.device,
    library: Library | None,
    *,
    prepack: bool,
    offloading: Offloading | None = None,
) -> Any:
    """With `offloading`, our own kernels keep to `--max-memory`, and otherwise accelerate does."""
    # In the checkpoint's own type, the library maps the weights and reads none of them.
    widens_later = bool(options.quantize or offloading) and dtype == torch.float32
    placement = {} if offloading else placement_arguments(options, device)
    model = _from_pretrained(checkpoint, options, "auto" if widens_later else dtype, placement)
    if not prepack or is_quantized(model):
        return model
    compute_dtype = torch.float32 if widens_later else model.dtype
    arena = _offloading_arena(model, offloading, compute_dtype) if offloading else Arena()
    if packer := _choose_packer(library, arena, options.quantize, compute_dtype):
        files = _MappedFiles(checkpoint.weights)
        try:
            _prepack_linears(model, packer, compute_dtype, files)
        except OSError as error:
            raise LoadError(f"cannot offload ({error}); set another --offload-folder") from error
        if library:
            _prepack_experts(model, packer, compute_dtype, files)
    model.offloaded_bytes = arena.offloaded_bytes
    if options.quantize:
        _warn_if_mostly_unquantized(model)
    if widens_later:
        _widen_all_but_embedding(model)
    return model


def is_quantized(model: Any) -> bool:
    """The library dequantizes FP8 and MXFP4 as it loads, where it has no kernels for them."""
    return bool(getattr(model, "is_quantized", False))


def _from_pretrained(
    checkpoint: Checkpoint,
    options: LoadOptions,
    dtype: torch.dtype | str,
    arguments: dict[str, Any],
) -> Any:
    model_class = choose_model_class(checkpoint)
    for name in options.engine_args:
        if flag := _ARGUMENTS_WITH_FLAGS.get(name):
            raise LoadError(f"--engine-arg {name} is set by the server; use {flag}")
    _check_quantization(checkpoint)
    passed = {name: v for name, v in options.engine_args.items() if name not in ROPE_ARGUMENTS}
    # In some releases SDPA ignores a soft cap, and the plain forward pass would be the wrong one.
    if getattr(checkpoint.config.get_text_config(), "attn_logit_softcapping", None):
        arguments["attn_implementation"] = "eager"
    # The library's bar and report would bury the one line that we give for a bad file.
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with reading(checkpoint.name, "weights"):
        loaded: Any = model_class.from_pretrained(
            checkpoint.folder,
            config=checkpoint.config,
            dtype=dtype,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
            **{**arguments, **passed},
        )
    model, report = loaded
    dropped = drop_towers(model, "audio_config")
    # A fine-tune of the text model may have kept the configuration of a tower, and not its weights.
    vision = tower_prefixes(model, "vision_config")
    if not checkpoint.image_processing or any(k.startswith(vision) for k in report["missing_keys"]):
        dropped += drop_towers(model, "vision_config")
    if checkpoint.pooling and checkpoint.pooling.modes:
        dropped += drop_pooler(model)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(dropped)):
        # The library would fill them with random numbers and carry on.
        what = f"{len(missing)} of its weights, such as {missing[0]}"
        raise LoadError(f"{checkpoint.name} lacks {what}; download or save it again")
    unread = (key for key in report["unexpected_keys"] if not key.startswith(dropped))
    if checkpoint.pooling:
        unread = (key for key in unread if not _POOLING_HEADS.search(key))
    refuse_unread(checkpoint, unread)
    return model.eval()


def _check_quantization(checkpoint: Checkpoint) -> None:
    """The library only warns of a method that it does not know, and reads the weights as floats."""
    config = checkpoint.quantization_config
    is_bitsandbytes = config.get("load_in_8bit") or config.get("load_in_4bit")
    if config and not (
        is_bitsandbytes or checkpoint.quantization in AUTO_QUANTIZATION_CONFIG_MAPPING
    ):
        method = checkpoint.quantization or "a quantization_config with no quant_method"
        what = f"{checkpoint.name} is quantized by {method}, which transformers does not apply"
        raise LoadError(f"{what}; use --backend vllm")


def _offloading_arena(model: Any, offloading: Offloading, dtype: torch.dtype) -> Arena:
    """The embedding table stays mapped, so of the rest only the linear layers can leave memory."""
    linear = [layer.weight for layer in model.modules() if type(layer) in _ORDINARY]
    leaving = {id(weight) for weight in (*linear, model.get_input_embeddings().weight)}
    staying = dtype.itemsize * sum(p.numel() for p in model.parameters() if id(p) not in leaving)
    if staying > offloading.cap_bytes:
        log.warning(
            "%d MiB of the weights cannot be offloaded, which is above the cap", staying >> 20
        )
    room = max(offloading.cap_bytes - staying, 0)
    return OffloadingArena(offloading.folder, room, sum(weight.numel() for weight in linear))


def _choose_packer(
    library: Library | None, arena: Arena, quantize: str | None, dtype: torch.dtype
) -> _Packer | None:
    if library:
        return partial(NativeLinear, library=library, arena=arena, quantize=quantize)
    if quantize:
        return TorchInt8Linear
    return OneDnnLinear if dtype == torch.float32 and OneDnnLinear.AVAILABLE else None


@torch.no_grad()
def _prepack_linears(
    model: Any, packer: _Packer, dtype: torch.dtype, files: "_MappedFiles"
) -> None:
    layers = model.named_modules()
    names = [name for name, layer in layers if type(layer) in _ORDINARY and layer.weight.is_cpu]
    _settle_weights(model, names)
    _copy_norms_and_biases(model)
    for name in names:
        layer = model.get_submodule(name)
        weight = _weight_of(layer)
        packed = packer(weight, layer.bias, dtype)
        if weight is model.get_input_embeddings().weight and weight.dtype == dtype:
            packed.weight = weight.detach()  # A tied weight stays anyway, so reading it is free.
        model.set_submodule(name, packed)
        files.release(weight)


@torch.no_grad()
def _prepack_experts(
    model: Any, packer: Callable[..., Any], dtype: torch.dtype, files: "_MappedFiles"
) -> None:
    for name in [name for name, module in model.named_modules() if holds_experts(module)]:
        module = model.get_submodule(name)
        weights = list(module.parameters())
        try:
            model.set_submodule(name, prepack_experts(module, partial(packer, dtype=dtype)))
        except Exception as error:
            log.warning("this model cannot take the compiled experts: %s", first_line(error))
            return
        for weight in weights:
            files.release(weight)


def _settle_weights(model: Any, linears: list[str]) -> None:
    """Run the model once, since it may change its weights then, as RWKV does to rescale them.

    The layers are about to be replaced, so they give zeros instead of reading their weights.
    """
    for layer in map(model.get_submodule, linears):
        width = len(_weight_of(layer))
        layer.forward = lambda rows, width=width: rows.new_zeros(*rows.shape[:-1], width)
    model(input_ids=torch.tensor([[0]]))


def _copy_norms_and_biases(model: Any) -> None:
    """Take these small weights out of the checkpoint's mapped file.

    Reading one there may map a whole huge page, and so the released weights around it.
    """
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data = parameter.data.clone()


def _weight_of(layer: Any) -> Any:
    """Return the weight as [out, in]."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _warn_if_mostly_unquantized(model: Any) -> None:
    layers = (layer for layer in model.modules() if isinstance(layer, PrepackedLinear))
    quantized = sum(layer.in_features * layer.out_features for layer in layers)
    if (others := model.num_parameters(exclude_embeddings=True)) > quantized:
        share = 100 * others / (others + quantized)
        log.warning("%d%% of the weights are not in ordinary linear layers, and stay floats", share)


def _widen_all_but_embedding(model: Any) -> None:
    """The embedding table stays in the checkpoint's file, so only the rows in use are resident."""
    embedding = model.get_input_embeddings()
    table = embedding.weight.detach()
    del embedding.weight
    embedding.weight = table
    if type(embedding) is torch.nn.Embedding:
        embedding.register_forward_hook(lambda _, __, output: output.float())
    else:
        embedding.padding_idx = None
        embedding.forward = partial(_embed_in_float32, embedding, embedding.forward, table)
    # The library reads a model's type from its first parameter, and some have none left.
    embedding.type_marker = torch.nn.Parameter(torch.empty(0))
    model.float()


def _embed_in_float32(
    embedding: Any, forward: Callable[..., Any], table: torch.Tensor, ids: torch.Tensor
) -> Any:
    """Run an embedding that computes, as Gemma's does, on a widened copy of the rows in use."""
    used, places = ids.unique(return_inverse=True)
    embedding.weight = table[used].float()
    try:
        return forward(places)
    finally:
        embedding.weight = table


class _MappedFiles:
    """The checkpoint's mapped files, whose pages are resident from first read until released."""

    def __init__(self, files: list[Path]) -> None:
        paths = {str(path.resolve()) for path in files}
        maps = psutil.Process().memory_maps(grouped=False) if sys.platform == "linux" else []
        bounds = (each.addr.split("-") for each in maps if each.path in paths)
        self._ranges = [range(int(start, 16), int(end, 16)) for start, end in bounds]

    def release(self, weight: torch.Tensor) -> None:
        """Release a weight's pages. One still needed, such as a tied embedding's, is reread."""
        start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
        size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if size > 0 and any(start in mapped for mapped in self._ranges):
            madvise = ctypes.CDLL(None).madvise
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
