"""Load a model's weights, and repack or quantize its linear layers one at a time."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import psutil
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import LoadOptions
from tokenwire_backends.loading.checkpoint import Checkpoint, reading
from tokenwire_backends.transformers.cpu.library import Library
from tokenwire_backends.transformers.cpu.linear import NativeLinear
from tokenwire_backends.transformers.cpu.memory import Arena
from tokenwire_backends.transformers.linear import OneDnnLinear, PackedLinear, TorchInt8Linear
from tokenwire_backends.transformers.offload import offload_arguments

_Packer: TypeAlias = Callable[[torch.Tensor, torch.Tensor | None, torch.dtype], PackedLinear]

_ORDINARY = (torch.nn.Linear, Conv1D)


class StoredEmbedding(torch.nn.Module):
    """Leaves the table in the checkpoint's file, so that only the rows in use are resident."""

    def __init__(self, embedding: torch.nn.Embedding) -> None:
        super().__init__()
        self.weight = embedding.weight.detach()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding(ids, self.weight).float()


def load_weights(
    checkpoint: Checkpoint,
    options: LoadOptions,
    dtype: torch.dtype | str,
    device: torch.device,
    library: Library | None,
    *,
    pack: bool,
) -> Any:
    # In the checkpoint's own type, the library maps the weights and reads none of them.
    widens_later = bool(options.quantize) and dtype == torch.float32
    model = _from_pretrained(checkpoint, options, "auto" if widens_later else dtype, device)
    if not pack:
        return model
    compute_dtype = torch.float32 if widens_later else model.dtype
    if packer := _choose_packer(library, options.quantize, compute_dtype):
        _pack_linears(model, packer, compute_dtype, _MappedFiles(checkpoint))
    if widens_later:
        if type(embedding := model.get_input_embeddings()) is torch.nn.Embedding:
            model.set_input_embeddings(StoredEmbedding(embedding))
        model.float()
    return model


def _from_pretrained(
    checkpoint: Checkpoint, options: LoadOptions, dtype: torch.dtype | str, device: torch.device
) -> Any:
    placement = offload_arguments(options, device)
    # The library's bar and report would bury the one line that we give for a bad file.
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with reading(checkpoint.name, "weights"):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            config=checkpoint.config,
            dtype=dtype,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
            **{**placement, **options.engine_args},
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        # The library would fill them with random numbers and carry on.
        what = f"{len(missing)} of its weights, such as {missing[0]}"
        raise LoadError(f"{checkpoint.name} lacks {what}; download or save it again")
    return model.eval() if placement else model.to(device).eval()


def _choose_packer(
    library: Library | None, quantize: str | None, dtype: torch.dtype
) -> _Packer | None:
    if library:
        return partial(NativeLinear, library=library, arena=Arena(), quantize=quantize)
    if quantize:
        return TorchInt8Linear
    return OneDnnLinear if dtype == torch.float32 and OneDnnLinear.AVAILABLE else None


@torch.no_grad()
def _pack_linears(model: Any, packer: _Packer, dtype: torch.dtype, files: "_MappedFiles") -> None:
    names = [name for name, layer in model.named_modules() if type(layer) in _ORDINARY]
    # A model may change its weights in its first forward pass, as RWKV does to rescale them.
    for layer in map(model.get_submodule, names):
        layer.register_forward_hook(lambda layer, *_: files.release(layer.weight))
    model(input_ids=torch.tensor([[0]]))
    for name in names:
        layer = model.get_submodule(name)
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        model.set_submodule(name, packer(weight, layer.bias, dtype))
        files.release(weight)


class _MappedFiles:
    """A checkpoint's pages count as resident from their first read until they are released."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        paths = {str(path.resolve()) for path in checkpoint.weights}
        maps = psutil.Process().memory_maps(grouped=False) if sys.platform == "linux" else []
        bounds = (each.addr.split("-") for each in maps if each.path in paths)
        self._ranges = [range(int(start, 16), int(end, 16)) for start, end in bounds]

    def release(self, weight: torch.Tensor) -> None:
        """A page that is still needed, such as a tied embedding's, is read from the file again."""
        if weight._version:  # It has been written to, and no longer equals the file.
            return
        start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
        size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if size > 0 and any(start in mapped for mapped in self._ranges):
            madvise = ctypes.CDLL(None).madvise
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
