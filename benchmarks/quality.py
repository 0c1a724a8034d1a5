"""Compare how far Tokenwire's int8 and llama.cpp's Q8_0 each stray from float32."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import divergence
from benchmarks.isolation import in_new_process
from benchmarks.models import short_name
from benchmarks.tables import print_table
from tools.artifacts import hub_model


def measure(models: Iterable[str], threads: int) -> None:
    rows = []
    for model in models:
        in_new_process(divergence.reference_logprobs, model, threads)
        baseline = in_new_process(divergence.q8_0_divergence, model, threads)
        ours = in_new_process(int8_divergence, model, threads)
        rows.append([short_name(model), f"{ours:.4f}", f"{baseline:.4f}", f"{ours / baseline:.2f}"])
    tokens = len(divergence.TEXT_FILES) * divergence.PIECE_TOKENS
    print_table(
        f"Mean KL divergence from float32, over {tokens:,} tokens of prose and code",
        ["model", "Tokenwire int8", "llama.cpp Q8_0", "ratio (lower is better)"],
        rows,
    )


def int8_divergence(model: str, threads: int) -> float:
    """Measure the compiled forward pass, which is the one that the other parts time."""
    from tokenwire_backends import LoadOptions
    from tokenwire_backends.runtime.runner import Segment
    from tokenwire_backends.transformers.backend import load_model
    from tokenwire_backends.transformers.cache import BLOCK_SIZE

    loaded = load_model(LoadOptions(model=str(hub_model(model)), quantize="int8", threads=threads))
    if loaded.info.execution_path != "compiled":
        raise RuntimeError(f"the execution path is {loaded.info.execution_path}, not compiled")
    loop: Any = loaded.loop  # The loop's protocol does not expose the runner.
    blocks = range(divergence.PIECE_TOKENS // BLOCK_SIZE)

    def logits(ids: list[int]) -> NDArray[np.float32]:
        segment = Segment(slot=0, start=0, token_ids=ids, logit_rows=len(ids), block_table=blocks)
        return np.asarray(loop.runner.model.forward([segment]), np.float32)

    return divergence.mean_divergence(model, threads, logits)
