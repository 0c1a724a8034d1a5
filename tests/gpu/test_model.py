"""Tiny models on the GPU path against their own forward pass, and what a failed part leads to."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu import stand_ins
from tests.support import sliding_windows, tiny_models
from tests.support.reference import Reference
from tests.support.servers import TOKENWIRE, ServerProcess
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.gpu import attention, cuda, fusion, graphs, sampler
from tokenwire_backends.transformers.gpu.model import GpuModel
from tools.workspace import ROOT

A, B = list(range(300, 400)), list(range(400, 440))
# The blocks are interleaved and in falling order, so that no history is contiguous.
TABLES = [range(13, -1, -2), range(14, -1, -2)]


def step(model, *chunks):
    """Run a step. Each chunk is a sequence's number, its positions, and how many rows it wants."""
    segments = [
        Segment(n, ids.start, (A, B)[n][ids.start : ids.stop], rows, block_table=TABLES[n])
        for n, ids, rows in chunks
    ]
    return model.forward(segments).copy()


def assert_right_logits(loaded, folder, dtype):
    model, (a, b) = loaded.loop.runner.model, map(Reference(folder).logits, (A, B))
    assert len(step(model, (1, range(2), 0))) == 0
    for chunks, expected in [
        # The steps are a prefill, full graphs, padded graphs, and a draft token beside a forced
        # token.
        ([(0, range(90), 2), (1, range(2, 3), 1)], [*a[88:90], b[2]]),
        ([(0, range(90, 91), 1), (1, range(3, 4), 1)], [a[90], b[3]]),
        ([(1, range(4, 5), 1)], [b[4]]),
        ([(1, range(5, 6), 1), (0, range(91, 93), 2)], [b[5], *a[91:93]]),
        ([(0, range(93, 95), 1), (1, range(6, 8), 2)], [a[94], *b[6:8]]),
    ]:
        error = np.linalg.norm(step(model, *chunks) - expected) / np.linalg.norm(expected)
        assert error < (1e-3 if dtype == torch.float32 else 0.1)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gemma3_text", "youtu"])
def test_every_fast_part_serves_and_gives_the_right_logits(load, tiny_model, dtype, architecture):
    loaded = load(tiny_model(architecture))
    assert (loaded.info.execution_path, loaded.info.fallbacks) == ("gpu", ())
    assert_right_logits(loaded, tiny_model(architecture), dtype)


def test_a_latent_that_the_kernel_cannot_take_costs_nothing_else(load, tiny_model, dtype):
    right = attention.TritonOperators._attend

    def attend(operators, owner, stores, inputs):
        if inputs.keys.shape[-1] > 64:
            raise RuntimeError("out of resource: shared memory")
        return right(operators, owner, stores, inputs)

    with mock.patch.object(attention.TritonOperators, "_attend", attend):
        loaded = load(tiny_model("youtu"))
        assert (loaded.info.execution_path, loaded.info.fallbacks) == ("gpu", ("latent-cache",))
        assert_right_logits(loaded, tiny_model("youtu"), dtype)


def test_experts_with_attention_sinks(load, tiny_model, dtype):
    """Some kernels for experts wait for the device, and then there can be no graphs."""
    loaded = load(tiny_model("gpt_oss"))
    assert loaded.info.execution_path == "gpu"
    assert set(loaded.info.fallbacks) <= {"compiled-layers", "cuda-graphs"}
    if dtype == torch.float32:  # In 16 bits, a near tie can choose another expert.
        assert_right_logits(loaded, tiny_model("gpt_oss"), dtype)


@pytest.mark.parametrize(
    ("architecture", "path", "fallbacks"),
    [
        ("llama4_text", "gpu", ()),
        ("gemma4_text", "gpu", ()),
        ("qwen3_5_text", "uncompiled", ("gpu",)),
    ],
)
def test_chunks_shared_kv_and_recurrent_layers(
    load, tiny_model, dtype, architecture, path, fallbacks
):
    pytest.importorskip("transformers", "5.27", reason="older releases name their cache otherwise")
    loaded = load(tiny_model(architecture))
    assert (loaded.info.execution_path, loaded.info.fallbacks) == (path, fallbacks)
    if dtype == torch.float32:
        assert_right_logits(loaded, tiny_model(architecture), dtype)


def test_a_decode_runs_no_python_and_a_prefill_only_compiled_layers(load, tiny_model):
    model = load(tiny_model()).loop.runner.model
    uncompiled = mock.Mock(side_effect=lambda **_: torch.compiler.set_stance("force_eager"))
    with mock.patch.object(model, "_compiler_stance", uncompiled), Operators() as operators:
        step(model, (0, range(70), 1))
    # Each of two layers has four products in place of seven, and then comes the output layer.
    assert operators.names.count("linear") == 2 * 4 + 1

    with torch.profiler.profile() as prefill:
        step(model, (0, range(70), 1))
    with torch.profiler.profile() as decode:
        step(model, (0, range(70, 71), 1))
    for profile, regions in ((prefill, 2), (decode, 0)):
        names = [event.name for event in profile.events()]
        assert sum(name.startswith("Torch-Compiled Region") for name in names) == regions


def test_a_deep_model_compiles_once_and_its_graphs_use_that(
    load, tmp_path, sentencepiece_folder, monkeypatch
):
    folder = tiny_models.save_model(tmp_path, sentencepiece_folder, "qwen3", num_hidden_layers=10)
    compiler = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compiler))
    monkeypatch.setattr(cuda, "GraphRecorder", stand_ins.CaptureOff)
    loaded = load(folder)
    with torch.profiler.profile() as decode:
        step(loaded.loop.runner.model, (0, range(1), 1))
    regions = sum(event.name.startswith("Torch-Compiled Region") for event in decode.events())
    assert (loaded.info.fallbacks, compiler.frame_count, regions) == ((), 1, 10)


def _wrong_attention(monkeypatch):
    """Make attention forget all but the last 40 tokens, which a short trial would not show."""
    right = attention.TritonOperators._attend
    wrong = lambda *given: right(*given[:-1], given[-1]._replace(window=40))  # noqa: E731
    monkeypatch.setattr(attention.TritonOperators, "_attend", wrong)


def _no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, f"{attention.__package__}.kernels", None)
    monkeypatch.delattr(f"{attention.__package__}.kernels", raising=False)


def _wrong_fusion(monkeypatch):
    monkeypatch.setattr(
        fusion, "linear", lambda *given: torch.nn.functional.linear(*given).flip(-1)
    )


def _wrong_compiler(monkeypatch):
    def compile_wrongly(forward, **_):
        return lambda states, **others: forward(states, **others) + states.flip(-1)

    monkeypatch.setattr(torch, "compile", compile_wrongly)


def _stale_graph(monkeypatch):
    """Break the graph of only one size, which the ordinary trial does not use."""
    right = graphs.DecodeGraphs._step
    monkeypatch.setattr(graphs, "_ROOM_FOR_DRAFTS", 8)
    monkeypatch.setattr(
        graphs.DecodeGraphs, "_step", lambda self, n: right(self, 4 if n == 8 else n)
    )


def _wrong_noise(monkeypatch):
    monkeypatch.setattr(sampler, "noise_bits", lambda *key: bytes(4 * key[-1]))


@pytest.mark.parametrize(
    ("fault", "fallback", "path"),
    [
        (_wrong_attention, "gpu", "uncompiled"),
        (_no_triton, "gpu", "uncompiled"),
        (_wrong_fusion, "fused-projections", "gpu"),
        (_wrong_compiler, "compiled-layers", "gpu"),
        (_stale_graph, "cuda-graphs", "gpu"),
        (_wrong_noise, "device-sampling", "gpu"),
    ],
)
def test_a_part_that_fails_is_named_and_left_out(
    load, tiny_model, dtype, caplog, fault, fallback, path
):
    with pytest.MonkeyPatch.context() as monkeypatch:
        fault(monkeypatch)
        loaded = load(tiny_model())
        assert (loaded.info.execution_path, loaded.info.fallbacks) == (path, (fallback,))
        ours = (record for record in caplog.records if record.name.startswith("tokenwire"))
        assert sum(record.levelno == logging.WARNING for record in ours) == 1
        assert isinstance(loaded.loop.runner, HostSamplingRunner) == (fallback == "device-sampling")
        assert_right_logits(loaded, tiny_model(), dtype)


def test_the_cache_is_sized_from_what_the_largest_step_leaves_free(load, tiny_model, monkeypatch):
    steps, right = [], GpuModel.logits

    def logits(self, segments):
        tokens = sum(len(segment.token_ids) for segment in segments)
        steps.append((tokens, sum(segment.logit_rows for segment in segments)))
        return right(self, segments)

    def free_memory(_):
        """Report free memory as if a step kept 64 bytes for each token of the largest so far."""
        free_memory.seen = list(steps)
        return 2**19 - 64 * max(steps)[0]

    monkeypatch.setattr(GpuModel, "logits", logits)
    monkeypatch.setattr("tokenwire_backends.transformers.backend.free_memory", free_memory)
    sizes = load(tiny_model(), max_concurrent=None).loop.runner.sizes
    tokens, rows = max(free_memory.seen)
    assert tokens >= sizes.batch_tokens
    assert rows >= sizes.slots
    assert 0.79 < sizes.cache_tokens * sizes.bytes_per_token / (2**19 - 64 * tokens) <= 0.9


@pytest.mark.usefixtures("triton")
def test_a_server_with_adapters(engines, sentencepiece_folder, tmp_path):
    """Here a CPU runs the real kernels and compiled layers, and the graphs with capture off."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    folder = tiny_models.save_model(tmp_path / "model", sentencepiece_folder, "llama", **heads)
    adapters = {
        kind: tiny_models.save_adapter(tmp_path / kind, folder, kind, seed=0)
        for kind in ("lora", "soft")
    }
    flags = [f"--adapter={name}={path}" for name, path in adapters.items()]
    flags += ["--context-length=64", "--max-concurrent=3", "--threads=1", "--dtype", engines.dtype]
    command = TOKENWIRE if engines.gpu else (sys.executable, "-m", "tests.gpu.stand_ins")
    with ServerProcess(folder, *flags, command=command, cwd=ROOT) as server:
        model = server.client.get_model()
        assert (model.execution_path, model.fallbacks) == ("gpu", []), server.log
        ask = partial(server.client.complete, tokens=B[:20], temperature=0, max_tokens=6)
        names = ["", "lora", "soft", ""]
        with ThreadPoolExecutor(len(names)) as pool:
            answers = [*pool.map(lambda name: ask(adapter=name), names), ask(cache_salt="alone")]
    for name, answer in zip([*names, ""], answers, strict=True):
        Reference(folder, adapters.get(name)).assert_greedy(B[:20], answer.token_ids, 6)


@pytest.mark.parametrize("architecture", ["gemma3_text", "mistral"])
def test_layers_with_a_window_have_a_small_pool_of_their_own(load, tiny_model, dtype, architecture):
    folder = tiny_model(architecture)
    with sliding_windows.small_sizes():
        loaded = load(folder, context_length=sliding_windows.CONTEXT, max_concurrent=3)
    assert (loaded.info.execution_path, loaded.info.fallbacks) == ("gpu", ())
    tolerance = 2e-3 if dtype == torch.float32 else 0.5
    sliding_windows.assert_long_sequences_are_right(loaded, Reference(folder), tolerance)
