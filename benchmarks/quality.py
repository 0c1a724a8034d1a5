"""Compare how far Tokenwire and llama.cpp each stray from float32."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import divergence
from benchmarks.divergence import SHORT_TEXTS, Corpus
from benchmarks.isolation import in_new_process
from benchmarks.models import short_name
from benchmarks.tables import print_table
from tokenwire_backends import LoadOptions
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.cache import BLOCK_SIZE
from tools.artifacts import gguf_model, hub_model

_STEP_TOKENS = 256  # Each stride of a corpus divides this.


def measure(models: Iterable[str], threads: int) -> None:
    rows = []
    for model in models:
        # The first comparison is with the checkpoint, and the others with the file's own weights.
        for kind in ("", "q4_k_m"):
            reference = in_new_process(
                divergence.reference_logprobs, model, kind, SHORT_TEXTS, threads
            )
            theirs = model, kind or "q8_0", reference, threads
            baseline = in_new_process(divergence.llama_cpp_divergence, *theirs)
            ours = in_new_process(our_divergence, model, kind, SHORT_TEXTS, reference, threads)
            weights = f"both on {kind.upper()}" if kind else "int8, and Q8_0"
            figures = f"{ours:.4f}", f"{baseline:.4f}", f"{ours / baseline:.2f}"
            rows.append([short_name(model), weights, *figures])
    tokens = len(SHORT_TEXTS.files) * SHORT_TEXTS.tokens
    print_table(
        f"Mean KL divergence from float32, over {tokens:,} tokens of prose and code",
        ["model", "weights", "Tokenwire", "llama.cpp", "ratio (lower is better)"],
        rows,
    )


def our_divergence(
    model: str,
    kind: str,
    corpus: Corpus,
    reference: Path,
    threads: int,
    kv_dtype: str | None = None,
) -> float:
    """Measure the compiled forward pass, which is the one that the other parts time."""
    from tokenwire_backends.transformers import backend
    from tokenwire_backends.transformers.gguf import backend as gguf_backend

    options = partial(LoadOptions, threads=threads, kv_dtype=kv_dtype)
    if kind:
        loaded = gguf_backend.prepare(options(model=str(gguf_model(kind, model))))()
    else:
        loaded = backend.load_model(options(model=str(hub_model(model)), quantize="int8"))
    if loaded.info.execution_path != "compiled":
        raise RuntimeError(f"the execution path is {loaded.info.execution_path}, not compiled")
    loop: Any = loaded.loop  # The loop's protocol does not expose the runner.
    blocks = range(corpus.tokens // BLOCK_SIZE)

    def logits(ids: list[int]) -> NDArray[np.float32]:
        rows = []
        for start in range(0, len(ids), _STEP_TOKENS):
            step = ids[start : start + _STEP_TOKENS]
            segment = Segment(0, start, step, logit_rows=len(step), block_table=blocks)
            every = loop.runner.model.forward([segment])
            rows.append(np.array(every[corpus.stride - 1 :: corpus.stride], np.float32))
        return np.concatenate(rows)

    return divergence.mean_divergence(model, corpus, reference, logits)
