"""The limit of a step on the compiled path: its int8 matrix products, and nothing else."""

import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from tokenwire_backends import LoadOptions
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.transformers.cpu.compiler.jit import Stage, batch_arguments
from tokenwire_backends.transformers.cpu.experts import PackedExperts
from tokenwire_backends.transformers.cpu.graph import Temporaries
from tokenwire_backends.transformers.cpu.linear import PackedLinear
from tokenwire_backends.transformers.cpu.matrices import Projections
from tokenwire_backends.transformers.cpu.threads import Pipeline
from tokenwire_backends.transformers.loading.setup import TorchSetup

_MOST_REPEATS = 15
_SECONDS_PER_STEP = 2


def product_seconds(folder: Path, threads: int, steps: Sequence[tuple[int, int]]) -> list[float]:
    """Return the best time of each step. A step is a number of tokens and of rows of logits."""
    options = LoadOptions(model=str(folder), device="cpu", quantize="int8", threads=threads)
    model = TorchSetup(options, Checkpoint(options), gpu_path=False).model
    most, output_layer = max(tokens for tokens, _ in steps), model.get_output_embeddings()
    temporary, rows = Temporaries(), cache(lambda size: torch.randn(most, size).numpy())
    outputs = cache(lambda size: torch.empty(most, size).numpy())
    layers: dict[object, list[Stage]] = {}
    for module in model.modules():
        if isinstance(module, PackedLinear):
            matrices = rows(module.in_features), outputs(module.out_features)
            layers[module] = Projections([module.matrix])(temporary, *matrices)
        elif isinstance(module, PackedExperts):
            # Tokens spread evenly over the experts, as they do with random weights.
            picks = model.config.num_experts_per_tok
            choices = rows(model.config.num_experts).argsort()[:, :picks].astype("float32")
            for part in (module.up, module.down):
                inputs, output = rows(part.in_features), outputs(picks * part.out_features)
                layers[part] = part.builder(picks, one_input=True)(
                    temporary, inputs, choices, output
                )
    last = layers.pop(output_layer)
    # Routing and quantizing the inputs are no products, so they run only once, and untimed.
    untimed = Pipeline([each for stages in layers.values() for each in stages[:-1]])
    products = Pipeline([stages[-1] for stages in layers.values()]), Pipeline(last[-1:])

    def best_time(step: tuple[int, int]) -> float:
        batches, times = [batch_arguments(rows=count) for count in step], list[float]()
        untimed.run(batches[0])
        while len(times) < 2 or (len(times) < _MOST_REPEATS and sum(times) < _SECONDS_PER_STEP):
            started = time.perf_counter()
            for pipeline, batch in zip(products, batches, strict=True):
                pipeline.run(batch)
            times.append(time.perf_counter() - started)
        return min(times)

    return list(map(cache(best_time), steps))
