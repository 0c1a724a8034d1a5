"""Stand-ins for CUDA on a CPU.

Run as a module, this is `tokenwire` on the GPU path. Under `TRITON_INTERPRET` it runs the real
kernels and compiled layers, and otherwise their quick stand-ins.
"""

import os
from contextlib import ExitStack
from functools import partial
from math import ceil
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sizing import GpuPolicy
from tokenwire_backends.transformers.attention import AttentionGroup, attend
from tokenwire_backends.transformers.batch import ForwardBatch, groups
from tokenwire_backends.transformers.cache import BLOCK_SIZE

_GPU = "tokenwire_backends.transformers.gpu"
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class CaptureOff:
    """A stand-in for a graph, which runs the Python code again over the fixed buffers."""

    def capture(self, work):
        return work


class Recorder:
    """A stand-in that holds the code to the rules of a CUDA graph.

    A replay repeats the operators and the kernel launches on the same tensors, and runs none of the
    Python between them.
    """

    def capture(self, work):
        work()
        with torch.compiler.set_stance("force_eager"), _Recording() as recording:
            work()
        return lambda: [call() for call in recording.calls]


def attend_in_torch(operators, owner, _, inputs):
    """Read the spans as the kernels do, in a thousandth of their interpreter's time."""
    output = inputs.queries.new_empty(*inputs.queries.shape[:2], inputs.values.shape[2])
    pools, spans = operators._kv(owner, inputs), operators._spans

    def launch():
        tables = spans.tables(inputs).tolist()
        segments = []
        for _, count, start, at in (s for s in spans.fields.view(-1, 4).tolist() if s[1]):
            table = tables[at : at + ceil((start + count) / BLOCK_SIZE)]
            if (
                segments
                and (last := segments[-1]).start + len(last.token_ids) == start
                and at == last.slot
            ):
                last.token_ids, last.block_table = range(len(last.token_ids) + count), table
            else:
                segments.append(Segment(at, start, range(count), 0, "", table))
        batch = ForwardBatch(segments)
        batch.visible_ends = None if spans.visible_ends is None else spans.visible_ends.tolist()
        grouped = [
            AttentionGroup(batch, each, inputs.window, output.device)
            for each in groups(batch.sequences)
        ]
        output.copy_(attend(grouped, pools, inputs, operators._is_causal(inputs)))

    if isinstance(recording := _get_current_dispatch_mode(), _Recording):
        recording.calls.append(launch)
    else:
        launch()
    return output


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "tokenwire":
            with self:
                return func.redispatch(_CPU_KERNEL, *args, **kwargs)
        # `lift_fresh` makes a tensor of the host's values, whose upload waits too.
        if waits_for_device(func, args) or func is torch.ops.aten.lift_fresh.default:
            raise RuntimeError(f"{func} waits for the device")
        result = func(*args, **kwargs)
        self.calls.append(partial(_repeat, func, args, kwargs, result))
        return result


def waits_for_device(func, args):
    """Return whether on CUDA the host would have to wait to learn a value or a shape."""
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})


def _repeat(func, args, kwargs, result):
    for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


def _patched(replacements):
    """Apply the replacements, and keep batches small."""
    replacements |= {
        f"{_GPU}.graphs._ROOM_FOR_DRAFTS": 4,
        f"{_GPU}.startup._PAGED": GpuPolicy(most_slots=4, batch_tokens=96),
        f"{_GPU}.startup.MOST_EXTRA_LOGIT_ROWS": 0,
    }
    stack = ExitStack()
    for name, replacement in replacements.items():
        stack.enter_context(mock.patch(name, replacement))
    return stack


def quick_stand_ins():
    """Replace graphs with recordings, trace the layers without compiling, and attend in torch."""
    return _patched(
        {
            f"{_GPU}.cuda.GraphRecorder": Recorder,
            f"{_GPU}.attention.TritonOperators._attend": attend_in_torch,
            "torch.compile": partial(torch.compile, backend="aot_eager"),
        }
    )


if __name__ == "__main__":
    from tokenwire.cli import main
    from tokenwire_backends.transformers import backend

    backend.load_model = partial(backend.load_model, gpu_path=True)
    interpreted = partial(_patched, {f"{_GPU}.cuda.GraphRecorder": CaptureOff})
    with interpreted() if os.getenv("TRITON_INTERPRET") else quick_stand_ins():
        main()
