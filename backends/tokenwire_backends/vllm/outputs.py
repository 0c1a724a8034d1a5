"""vLLM's outputs as steps."""

from array import array
from collections.abc import Iterable, Mapping
from typing import Any

from tokenwire_backends.interface import LEAST_LOGPROB, Job, Step, TokenLogprob


def to_step(output: Any, job: Job) -> Step:
    [choice] = output.outputs
    step = Step(choice.token_ids)
    step.cached_tokens = min(output.num_cached_tokens or 0, len(job.prompt_ids))
    if job.logprobs is not None and choice.token_ids:
        step.scores = _token_logprobs(choice.token_ids, choice.logprobs, job.logprobs)
    if job.prompt_logprobs is not None and output.prompt_logprobs:
        entries = output.prompt_logprobs[1:]
        step.prompt_scores = _token_logprobs(job.prompt_ids[1:], entries, job.prompt_logprobs)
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
