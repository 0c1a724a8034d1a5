"""Compare how far Tokenwire and llama.cpp each stray from float32."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import divergence
from benchmarks.isolation import in_new_process
from benchmarks.models import short_name
from benchmarks.tables import print_table
from tokenwire_backends import LoadOptions
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.cache import BLOCK_SIZE
from tools.artifacts import gguf_model, hub_model


def measure(models: Iterable[str], threads: int) -> None:
    rows = []
    for model in models:
        # The first comparison is with the checkpoint, and the others with the file's own weights.
        for kind in ("", "q4_k_m"):
            reference = in_new_process(divergence.reference_logprobs, model, kind, threads)
            theirs = model, kind or "q8_0", reference, threads
            baseline = in_new_process(divergence.llama_cpp_divergence, *theirs)
            ours = in_new_process(_our_divergence, model, kind, reference, threads)
            weights = f"both on {kind.upper()}" if kind else "int8, and Q8_0"
            figures = f"{ours:.4f}", f"{baseline:.4f}", f"{ours / baseline:.2f}"
            rows.append([short_name(model), weights, *figures])
    tokens = len(divergence.TEXT_FILES) * divergence.PIECE_TOKENS
    print_table(
        f"Mean KL divergence from float32, over {tokens:,} tokens of prose and code",
        ["model", "weights", "Tokenwire", "llama.cpp", "ratio (lower is better)"],
        rows,
    )


def _our_divergence(model: str, kind: str, reference: Path, threads: int) -> float:
    """Measure the compiled forward pass, which is the one that the other parts time."""
    from tokenwire_backends.transformers import backend
    from tokenwire_backends.transformers.gguf import backend as gguf_backend

    if kind:
        options = LoadOptions(model=str(gguf_model(kind, model)), threads=threads)
        loaded = gguf_backend.prepare(options)()
    else:
        options = LoadOptions(model=str(hub_model(model)), quantize="int8", threads=threads)
        loaded = backend.load_model(options)
    if loaded.info.execution_path != "compiled":
        raise RuntimeError(f"the execution path is {loaded.info.execution_path}, not compiled")
    loop: Any = loaded.loop  # The loop's protocol does not expose the runner.
    blocks = range(divergence.PIECE_TOKENS // BLOCK_SIZE)

    def logits(ids: list[int]) -> NDArray[np.float32]:
        segment = Segment(slot=0, start=0, token_ids=ids, logit_rows=len(ids), block_table=blocks)
        return np.asarray(loop.runner.model.forward([segment]), np.float32)

    return divergence.mean_divergence(model, reference, logits)
