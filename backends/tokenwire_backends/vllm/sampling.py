"""A job as the arguments of vLLM's `SamplingParams`, with none left to vLLM's defaults."""

import hashlib
import math
from typing import Any

from tokenwire_backends.errors import LoadError, Unsupported
from tokenwire_backends.interface import Bans, Job

_MAX_MAGNITUDE = 2
# vLLM's GPU sampler keeps these in tables of 1,024 and 128 entries, and crashes on more. The rest
# is room for the model's own end tokens.
_MAX_BIAS_ENTRIES = 1000
_MAX_ENDING_IDS = 100


def check_bans(model: str, bans: Bans) -> None:
    """Refuse the bans that vLLM's sampler cannot apply. Its own bad words ignore the prompt."""
    for what, is_set in (
        ("begin_suppress_tokens", bans.first_ids),
        ("bad_words_ids of several tokens", bans.sequences),
        (f"more than {_MAX_BIAS_ENTRIES} suppress_tokens", len(bans.ids) > _MAX_BIAS_ENTRIES),
    ):
        if is_set:
            raise LoadError(f"{model} sets {what}, which vLLM cannot apply; use another --backend")


def sampling_arguments(job: Job, vocab_size: int) -> dict[str, Any]:
    sampling = job.sampling
    for name in ("temperature", "frequency_penalty", "presence_penalty"):
        if abs(getattr(sampling, name)) > _MAX_MAGNITUDE:
            raise Unsupported(f"sampling.{name}", f"takes no value beyond {_MAX_MAGNITUDE}")
    if len(sampling.logit_bias) > (room := _MAX_BIAS_ENTRIES - len(job.bans.ids)):
        raise Unsupported("sampling.logit_bias", f"takes at most {room} entries")
    few_endings = len(job.ending_ids) <= _MAX_ENDING_IDS
    if job.min_tokens and not few_endings:
        raise Unsupported("stopping.token_ids", f"takes at most {_MAX_ENDING_IDS} with min_tokens")
    if job.constraint and job.logprobs is not None:
        # vLLM masks the logits before it takes what it calls the raw logprobs.
        raise Unsupported("output.logprobs", "cannot give raw logprobs under a constraint")
    resumed = len(job.resumed_ids)
    return {
        "temperature": sampling.temperature,
        "top_k": sampling.top_k if sampling.top_k < vocab_size else 0,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        # One seed in a batch turns the fused top-k and top-p sampler off for all of it.
        "seed": _seed(job) if job.repeatable and sampling.temperature else None,
        "logit_bias": {**sampling.logit_bias, **dict.fromkeys(job.banned_ids, -math.inf)} or None,
        "max_tokens": job.max_tokens - resumed,
        "min_tokens": max(0, min(job.min_tokens, job.max_tokens) - resumed),
        # The job's endings stand in for vLLM's own. Without them it runs on until it is aborted.
        "ignore_eos": True,
        "stop_token_ids": sorted(job.ending_ids) if few_endings else [],
        "logprobs": job.logprobs,
        "prompt_logprobs": job.prompt_logprobs,
        "detokenize": False,
    }


def _seed(job: Job) -> int:
    """Derive a seed that differs for each choice and each resumption.

    It must fit a signed integer, and on a CPU only its low 32 bits count.
    """
    key = f"{job.sampling.seed} {job.choice} {len(job.resumed_ids)}"
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:7])
