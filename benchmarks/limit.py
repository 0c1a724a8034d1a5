"""The limit of a step on the compiled path: its int8 matrix products, and nothing else."""

import time
from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM

from tokenwire_backends.transformers.cpu.compiler import Compiler
from tokenwire_backends.transformers.cpu.library import Batch, Library, Pipeline, Rows
from tokenwire_backends.transformers.cpu.linear import NativeLinear
from tokenwire_backends.transformers.cpu.memory import Arena
from tools.artifacts import hub_model

_MOST_REPEATS = 15
_SECONDS_PER_STEP = 2


@torch.no_grad()
def product_seconds(model: str, threads: int, steps: Sequence[tuple[int, int]]) -> list[float]:
    """Return the best time of each step. A step is a number of tokens and of rows of logits."""
    torch.set_num_threads(threads)
    library, arena = Library(Compiler(None)), Arena()
    plain = AutoModelForCausalLM.from_pretrained(hub_model(model))
    layers = [
        NativeLinear(
            each.weight, None, torch.float32, library=library, arena=arena, quantize="int8"
        )
        for each in plain.modules()
        if isinstance(each, torch.nn.Linear)
    ]
    most = max(tokens for tokens, _ in steps)
    source = torch.randn(most, max(layer.in_features for layer in layers))
    outputs = {size: torch.empty(most, size) for size in {layer.out_features for layer in layers}}
    # Quantizing the inputs is not a product, so it is left out. Their values do not change the
    # time.
    scratch = torch.zeros(most * max(each.prepared_row_bytes for each in layers), dtype=torch.uint8)
    products = [
        layer.stages(Rows.of(source), scratch, [(layer, Rows.of(outputs[layer.out_features]))])[-1]
        for layer in layers
    ]
    pipeline = Pipeline(library, [*products[:-1], products[-1]._replace(logit_rows_only=True)])
    best = {step: _best_time(pipeline, Batch(*step)) for step in set(steps)}
    return [best[step] for step in steps]


def _best_time(pipeline: Pipeline, batch: Batch) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < _MOST_REPEATS and sum(times) < _SECONDS_PER_STEP):
        started = time.perf_counter()
        pipeline.run(batch)
        times.append(time.perf_counter() - started)
    return min(times)
