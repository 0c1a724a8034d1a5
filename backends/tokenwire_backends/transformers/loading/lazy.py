"""Keep transformers from making copies of weights that are about to be packed.

The library maps a checkpoint's files, and reads a tensor only to widen it or to stack it with
those of the other experts. Here it does neither, and the packer later reads one at a time.
For a quantized matrix the library gets a placeholder of floats, which it renames and checks like
any other weight.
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
from transformers import core_model_loading, modeling_utils

from tokenwire_backends.transformers.cpu.experts import ExpertWeights, holds_experts
from tokenwire_backends.transformers.cpu.stored import Stacked
from tokenwire_backends.transformers.loading.quantized.matrix import QuantizedMatrix
from tokenwire_backends.transformers.loading.quantized.tensors import Quantized, QuantizedTensors

library: Any = core_model_loading
modeling: Any = modeling_utils
_LIBC = ctypes.CDLL(None)


class LazyWeights:
    def __init__(self, files: list[Path], quantized: QuantizedTensors | None) -> None:
        self._paths = {str(path.resolve()) for path in files}
        self._mapped: list[range] = []
        self._experts: dict[str, ExpertWeights] = {}
        self._quantized = quantized or QuantizedTensors({}, set())
        # A placeholder is known by its address, and is kept so that no other tensor takes that.
        self._placeholders: dict[int, tuple[torch.Tensor, Quantized]] = {}
        self.dequantized_weights = 0

    @contextmanager
    def loading(self) -> Iterator[None]:
        """In this block, matrices of 16 bits stay so, and stacks of experts are placeholders."""
        materialize, convert = library.spawn_materialize, library.WeightConverter.convert
        load = modeling.convert_and_load_state_dict_in_model
        modeling.convert_and_load_state_dict_in_model = partial(self._load, load)
        library.spawn_materialize = partial(self._materialize, materialize)
        library.WeightConverter.convert = lambda *a, **named: self._convert(convert, *a, **named)
        try:
            yield
        finally:
            library.spawn_materialize, library.WeightConverter.convert = materialize, convert
            modeling.convert_and_load_state_dict_in_model = load
        maps = psutil.Process().memory_maps(grouped=False) if sys.platform == "linux" else []
        bounds = (each.addr.split("-") for each in maps if each.path in self._paths)
        self._mapped = [range(int(start, 16), int(end, 16)) for start, end in bounds]

    def reader(self, name: str, parameter: torch.Tensor) -> ExpertWeights:
        """Return the reader of a parameter that has a part for each expert."""
        if isinstance(matrices := self.quantized(parameter), list):
            return self._quantized_experts([matrices])
        return self._experts.pop(name, parameter.__getitem__)

    def quantized(self, tensor: torch.Tensor) -> Quantized | None:
        """Return what a placeholder stands for."""
        return self._placeholders.get(tensor.data_ptr(), (None, None))[1]

    def floats(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor, or a placeholder's real weights, for a use that has no kernel."""
        if (weights := self.quantized(tensor)) is None:
            return tensor
        self.dequantized_weights += tensor.numel()
        if isinstance(weights, list):
            return torch.stack([each.dequantized().T.to(tensor.dtype) for each in weights])
        return weights.dequantized().to(tensor.dtype)

    def release(self, *tensors: torch.Tensor) -> None:
        """Release the pages of mapped weights. One still needed, such as a tied one, is reread."""
        for tensor in tensors:
            if isinstance(matrix := self.quantized(tensor), QuantizedMatrix):
                self.release(*matrix.tensors)
            if not (tensor.is_contiguous() or (tensor.dim() == 2 and tensor.T.is_contiguous())):
                continue
            start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
            size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
            if size > 0 and any(start in mapped for mapped in self._mapped):
                _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)

    def _load(self, load: Callable[..., Any], *, state_dict: dict[str, Any], **named: Any) -> Any:
        weights, parts = self._quantized
        rest = {name: each for name, each in state_dict.items() if name not in parts}
        return load(state_dict=rest | weights, **named)

    def _materialize(
        self, own: Any, _: Any, tensor: Any, device: Any, dtype: Any, **named: Any
    ) -> Any:
        if isinstance(tensor, QuantizedMatrix | list):
            return partial(self._placeholder, tensor, dtype)
        read = own(None, tensor, device, None, **named)

        def job() -> Any:
            is_narrow = (stored := read()).dtype in (torch.bfloat16, torch.float16)
            stays = is_narrow and stored.dim() > 1 and dtype == torch.float32
            return stored if stays or dtype is None else stored.to(dtype)

        return job

    def _placeholder(self, weights: Quantized, dtype: torch.dtype) -> torch.Tensor:
        if isinstance(weights, list):
            shape = [len(weights), weights[0].in_features, weights[0].out_features]
        else:
            shape = [weights.out_features, weights.in_features]
        tensor = torch.full((), torch.nan, dtype=dtype).expand(shape)
        self._placeholders[tensor.data_ptr()] = tensor, weights
        return tensor

    def _quantized_experts(self, projections: list[list[QuantizedMatrix]]) -> ExpertWeights:
        """Return a reader that puts each expert's projections one below the other."""

        def read(expert: int) -> Stacked:
            # A matrix is read after it is returned, and the experts are packed in order.
            self.release(*(tensor for each in projections for tensor in each[expert - 1].tensors))
            return Stacked(tuple(each[expert] for each in projections))

        return read

    def _joined(self, converter: Any, module: Any, shape: torch.Size) -> ExpertWeights | None:
        """Return a reader if the converter only joins quantized experts of one format."""
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
        joining = [(library.MergeModulelist, 0), (library.Concatenate, 1)]
        if steps != joining[: len(steps)] or getattr(module, "is_transposed", True):
            return None
        sources = [converter.collected_tensors.get(key, []) for key in converter.source_patterns]
        projections: Any = [[*map(self.quantized, each)] for each in sources]
        if not all(len(each) == shape[0] and all(each) for each in projections):
            return None
        kinds = {(each.format, each.in_features) for own in projections for each in own}
        heights = {sum(each.out_features for each in own) for own in zip(*projections, strict=True)}
        fits = kinds == {(projections[0][0].format, shape[2])} and heights == {shape[1]}
        return self._quantized_experts(projections) if fits else None

    def _convert(self, convert: Callable[..., Any], converter: Any, name: str, **named: Any) -> Any:
        owner, _, own_name = name.rpartition(".")
        merges = any(isinstance(step, library.MergeModulelist) for step in converter.operations)
        converter.collected_tensors = sources = converter.materialize_tensors()
        stacks = merges and holds_experts(module := named["model"].get_submodule(owner))
        shape = getattr(module, own_name).shape if stacks else torch.Size()
        if stacks and (joined := self._joined(converter, module, shape)):
            self._experts[name] = joined
            return {name: next(iter(sources.values()))[0].new_full((), torch.nan).expand(shape)}
        for tensors in sources.values():
            tensors[:] = map(self.floats, tensors)
        if not stacks:
            return convert(converter, name, **named)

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
