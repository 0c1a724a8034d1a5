"""Keep transformers from making copies of weights that are about to be packed.

The library maps a checkpoint's files, and reads a tensor only to widen it or to stack it with
those of the other experts. Here it does neither, and the packer later reads one at a time.
"""

import copy
import ctypes
import mmap
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import core_model_loading

from tokenwire_backends.transformers.cpu.experts import ExpertWeights, holds_experts

library: Any = core_model_loading
_LIBC = ctypes.CDLL(None)


class LazyWeights:
    def __init__(self, files: list[Path]) -> None:
        self._paths = {str(path.resolve()) for path in files}
        self._mapped: list[range] = []
        self._experts: dict[str, ExpertWeights] = {}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """In this block, matrices of 16 bits stay so, and stacks of experts are placeholders."""
        materialize, convert = library.spawn_materialize, library.WeightConverter.convert
        library.spawn_materialize = partial(_materialize, materialize)
        library.WeightConverter.convert = lambda *a, **named: self._convert(convert, *a, **named)
        try:
            yield
        finally:
            library.spawn_materialize, library.WeightConverter.convert = materialize, convert
        maps = psutil.Process().memory_maps(grouped=False) if sys.platform == "linux" else []
        bounds = (each.addr.split("-") for each in maps if each.path in self._paths)
        self._mapped = [range(int(start, 16), int(end, 16)) for start, end in bounds]

    def reader(self, name: str, parameter: torch.Tensor) -> ExpertWeights:
        """Return the reader of a parameter that has a part for each expert."""
        return self._experts.pop(name, parameter.__getitem__)

    def release(self, *tensors: torch.Tensor) -> None:
        """Release the pages of mapped weights. One still needed, such as a tied one, is reread."""
        for tensor in filter(torch.Tensor.is_contiguous, tensors):
            start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
            size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
            if size > 0 and any(start in mapped for mapped in self._mapped):
                _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)

    def _convert(self, convert: Callable[..., Any], converter: Any, name: str, **named: Any) -> Any:
        owner, _, own_name = name.rpartition(".")
        merges = any(isinstance(step, library.MergeModulelist) for step in converter.operations)
        if not (merges and holds_experts(module := named["model"].get_submodule(owner))):
            return convert(converter, name, **named)
        sources, shape = converter.materialize_tensors(), getattr(module, own_name).shape

        def converted(experts: slice) -> Any:
            part = copy.copy(converter)
            part.collected_tensors = {key: tensors[experts] for key, tensors in sources.items()}
            return convert(part, name, **named)

        def read(expert: int) -> torch.Tensor:
            weight: torch.Tensor = converted(slice(expert, expert + 1))[name][0]
            # A read may map a whole huge page, and so bring back the released experts around it.
            done = slice(None) if expert == shape[0] - 1 else slice(expert, expert + 1)
            self.release(*(each for tensors in sources.values() for each in tensors[done]))
            return weight

        alike = all(
            [t.shape for t in each] == [each[0].shape] * shape[0] for each in sources.values()
        )
        if not alike or (first := read(0)).shape != shape[1:]:
            return converted(slice(None))  # The library then reports what is wrong with the file.
        self._experts[name] = read
        return {name: first.new_full((), torch.nan).expand(shape)}


def _materialize(own: Any, _: Any, tensor: Any, device: Any, dtype: Any, **named: Any) -> Any:
    read = own(None, tensor, device, None, **named)

    def job() -> Any:
        is_narrow = (stored := read()).dtype in (torch.bfloat16, torch.float16)
        stays = is_narrow and stored.dim() > 1 and dtype == torch.float32
        return stored if stays or dtype is None else stored.to(dtype)

    return job
