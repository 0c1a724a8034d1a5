"""vLLM's outputs as steps."""

from array import array
from collections.abc import Iterable, Mapping
from typing import Any

from tokenwire_backends.interface import LEAST_LOGPROB, Job, Step, TokenLogprob


def lacks_prompt_logprobs(output: Any, job: Job) -> bool:
    """Tell whether the prefix cache covered a position whose logits the job needs."""
    cached = output.num_cached_tokens or 0
    return job.prompt_logprobs is not None and cached >= job.prompt_logprobs_from


def to_step(output: Any, job: Job) -> Step:
    [choice] = output.outputs
    step = Step(choice.token_ids)
    step.cached_tokens = min(output.num_cached_tokens or 0, len(job.prompt_ids))
    if job.logprobs is not None and choice.token_ids:
        step.scores = _token_logprobs(choice.token_ids, choice.logprobs, job.logprobs)
    if job.prompt_logprobs is not None and output.prompt_logprobs:
        ids = job.prompt_ids[job.prompt_logprobs_from :]
        entries = output.prompt_logprobs[len(output.prompt_logprobs) - len(ids) :]
        step.prompt_scores = _token_logprobs(ids, entries, job.prompt_logprobs)
    return step


def _token_logprobs(
    ids: Iterable[int], entries: Iterable[Mapping[int, Any]], count: int
) -> list[TokenLogprob]:
    results = []
    for token, entry in zip(ids, entries, strict=True):
        logprobs = {id_: max(LEAST_LOGPROB, value.logprob) for id_, value in entry.items()}
        best = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:count]
        values = array("f", map(logprobs.__getitem__, best))
        results.append(TokenLogprob(token, logprobs[token], array("i", best), values))
    return results
