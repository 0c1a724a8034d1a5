"""Helpers for the kernels' tests. Run as a module, this prints a digest of every kernel's bits."""

import hashlib
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from tokenwire_backends.loading import host
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.attention import AttentionInputs
from tokenwire_backends.transformers.batch import Adapters, ForwardBatch, Lora
from tokenwire_backends.transformers.cache import MAX_DRAFT_STATES
from tokenwire_backends.transformers.cpu.compiler.jit import COMPILER
from tokenwire_backends.transformers.cpu.experts import GroupedLinear
from tokenwire_backends.transformers.cpu.kernels.block_formats import fields
from tokenwire_backends.transformers.cpu.kernels.formats import FORMATS
from tokenwire_backends.transformers.cpu.linear import PackedLinear
from tokenwire_backends.transformers.cpu.matrices import Packer
from tokenwire_backends.transformers.cpu.operators import CpuOperators
from tokenwire_backends.transformers.cpu.program import Program
from tokenwire_backends.transformers.cpu.threads import set_threads, thread_count
from tokenwire_backends.transformers.cpu.trace import trace

CPU = torch.device("cpu")
# Between them, these use each operation on bytes that differs from one instruction set to another.
ONE_FORMAT_OF_EACH_KIND = ("Q4_K", "Q6_K", "Q8_0", "IQ4_NL")
TWO_LORAS = Adapters({"a": 0, "b": 1}, {}, {})


def error(actual, expected):
    """Return the largest relative error of any row."""
    actual, expected = actual.flatten(1), expected.flatten(1)
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


def random_blocks(name, rows, width, seed=0, fill=None):
    """Return a stored matrix with random bits, or bytes of `fill`, but with ordinary scales."""
    format, generator = FORMATS[name], np.random.default_rng(seed)
    shape = rows, width // format.depth
    parts = []
    for field, dtype, count in fields(format.layout):
        if "float" in dtype:
            values = (generator.integers(-2000, 2000, (*shape, count)) / 2**19).astype(dtype)
        elif field == "exponent":
            values = generator.integers(118, 124, (*shape, count), "uint8")
        else:
            values = generator.integers(0, 256, (*shape, count * np.dtype(dtype).itemsize), "uint8")
            values = values if fill is None else np.full_like(values, fill)
        parts.append(values.view("uint8"))
    data = np.concatenate(parts, 2).reshape(rows, -1)
    shape = {"out_features": rows, "in_features": width}
    return SimpleNamespace(format=name, read=lambda own: data[own.start : own.stop], **shape)


@contextmanager
def threads(count):
    before = thread_count()
    set_threads(count)
    try:
        yield
    finally:
        set_threads(before)


def alike_in_any_batch(layer, rows):
    """Return the layer's outputs, whose bits must be the same for fewer rows on one thread."""
    with threads(3):
        whole = layer(rows)
    with threads(1):
        for count in range(14):
            assert layer(rows[:count]).equal(whole[:count])
    return whole


def with_cache(kind=CpuOperators, dtype=torch.float32):
    operators = kind(dtype, CPU)
    operators.blocks.resize(96)
    operators.states.resize(3 + MAX_DRAFT_STATES)
    return operators


def in_chunks(operators, call, tensors, stops, sequences=(0, 1)):
    """Feed `call` some sequences side by side, up to each stop. Tensors are [sequence, token, ...].

    Their blocks are interleaved and descending, so that no history is contiguous.
    """
    outputs = []
    for start, stop in zip([0, *stops], stops, strict=False):
        ids = range(start, stop)
        segments = [Segment(2 - n, start, ids, 0, "", range(95 - n, -1, -2)) for n in sequences]
        operators.begin(ForwardBatch(segments))
        chunks = (each[list(sequences), start:stop].flatten(0, 1) for each in tensors)
        outputs.append(call(operators, *chunks).unflatten(0, (len(sequences), -1)))
    return torch.cat(outputs, 1).flatten(0, 1)


def compiled(function, rows):
    """Trace `function` on one row, and run it on all."""
    program = Program(trace(lambda inputs: function(inputs["x"]), {"x": rows[:1].clone()}))
    program.bind(len(rows))
    batch = ForwardBatch([Segment(0, 0, [0] * len(rows), len(rows), "", range(len(rows)))])
    batch.columns = {}
    return torch.tensor(program.run(batch, {"x": rows.float().numpy()}))


def digest():
    """Hash what each kernel gives for inputs that are the same on every machine."""
    generator = np.random.default_rng(0)

    def noise(*shape):
        return torch.from_numpy(generator.integers(-(2**20), 2**20, shape).astype("f") / 2**19)

    results, rows = [], noise(21, 150)
    for quantize, dtype in [("int8", torch.float32), (None, torch.float32), (None, torch.bfloat16)]:
        results.append(PackedLinear(noise(70, 150).to(dtype), noise(70), Packer(quantize))(rows))
    for name in ONE_FORMAT_OF_EACH_KIND:
        results.append(PackedLinear(random_blocks(name, 70, 256), None, Packer())(noise(21, 256)))
    experts = GroupedLinear(3, noise(3, 70, 150).__getitem__, None, Packer("int8"))
    results.append(experts(rows[:, None], torch.arange(42).view(21, 2) % 3))

    def attend(operators, *tensors):
        return operators.attention(AttentionInputs(*tensors, 0.2, soft_cap=5.0))

    heads = [noise(2, 300, count, 24) for count in (3, 1, 1)]
    for dtype in (torch.float16, torch.int8):
        results.append(in_chunks(with_cache(dtype=dtype), attend, heads, [299, 300]))
    # A vector with one feature has only the largest bytes once it is rotated, and these would
    # saturate a sum of pairs.
    spikes = [each * (torch.arange(24) == 0) for each in heads]
    spikes[1][:, ::16] = 0
    results.append(in_chunks(with_cache(dtype=torch.int8), attend, spikes, [300]))
    # Here torch would compute the decays, so they are exactly 1.
    scan = [
        *(noise(2, 9, 2, n) / 4 for n in (8, 8, 40)),
        torch.zeros(2, 9, 2, 1, 1),
        noise(2, 9, 2),
    ]
    results.append(in_chunks(with_cache(), CpuOperators.recurrence, scan, [9]))
    taps, operators = noise(5, 150), with_cache()
    operators.begin(ForwardBatch([Segment(0, 0, range(21), 0, "b", range(2))], TWO_LORAS))
    results.append(operators.convolution(rows, taps[:4], taps[4]))
    lora = Lora(noise(5, 150), noise(5, 70), [0, 2, 5])
    results.append(operators.add_lora(lora, rows, noise(21, 70)))

    def row_function(x):
        gated = functional.gelu(x) * functional.silu(x).tanh() + (x * 1e4).cos()
        return functional.softplus(functional.layer_norm(gated, [150])).softmax(-1)

    results.append(compiled(row_function, rows))
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in results)).hexdigest()


if __name__ == "__main__":
    COMPILER.cache = host.private_folder(host.compile_cache(None))
    print(digest())
