"""transformers' own `generate`, with no server around it. Runs in a worker process."""

import time
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.workload import ANSWER_TOKENS, SAMPLING, Score


def run(folder: Path, threads: int, prompts: list[list[int]]) -> Score:
    import torch

    torch.set_num_threads(threads)
    model = _load(folder)
    moments = []

    def note_time(_: object, scores: object) -> object:
        moments.append(time.perf_counter())
        return scores

    ids = torch.tensor(prompts)
    start = time.perf_counter()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=ANSWER_TOKENS,
        max_new_tokens=ANSWER_TOKENS,
        do_sample=True,
        logits_processor=[note_time],
        **SAMPLING,
    )
    return Score(len(prompts) * ANSWER_TOKENS / (time.perf_counter() - start), moments[0] - start)


@cache
def _load(folder: Path) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
