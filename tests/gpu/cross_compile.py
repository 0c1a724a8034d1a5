"""Compile each launch of the attention kernels to machine code for a GPU that is not there.

It prints each kernel's name and the bytes of shared memory that it needs.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.attention import AttentionInputs
from tokenwire_backends.transformers.batch import ForwardBatch
from tokenwire_backends.transformers.gpu.attention import TritonOperators

# The cases are Llama 4 on an H100, and the widest heads with every option on an L4.
CASES = [
    (90, torch.bfloat16, 32, 128, {"chunk": 8192}),
    (89, torch.float16, 16, 256, {"window": 4096, "soft_cap": 50.0, "sinks": torch.zeros(16)}),
]
run = triton.JITFunction.run


def compile_only(self, *arguments, **keywords):
    kernel = run(self, *arguments, **keywords | {"warmup": True})
    assert kernel.asm["cubin"]
    print(kernel.name, kernel.metadata.shared)


def attend(capability, dtype, heads, size, options):
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    operators = TritonOperators(dtype, torch.device("cpu"))
    operators.blocks.resize(8)
    for tokens, bidirectional in ((1, ()), (100, ()), (100, [range(50)])):
        operators.begin(
            ForwardBatch([Segment(0, 0, range(tokens), 0, "", range(8), bidirectional)])
        )
        tensors = (torch.empty(tokens, count, size, dtype=dtype) for count in (heads, 8, 8))
        operators.attention(AttentionInputs(*tensors, 0.1, **options))


if __name__ == "__main__":
    triton.JITFunction.run = compile_only
    for case in CASES:
        attend(*case)
