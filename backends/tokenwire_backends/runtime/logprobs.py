"""Logprobs from a row of raw logits."""

from array import array

import numpy as np

from tokenwire_backends.interface import LEAST_LOGPROB, TokenLogprob
from tokenwire_backends.runtime.sampler import Logits, finite, top_k_ids


def log_softmax(logits: Logits) -> Logits:
    """Return the logprobs as a new array, so the sampler may still overwrite `logits`."""
    logprobs: Logits = logits - finite(logits.max())
    logprobs -= np.log(np.exp(logprobs).sum())
    np.maximum(logprobs, LEAST_LOGPROB, out=logprobs)
    return logprobs


def token_logprob(logprobs: Logits, token: int, alternatives: int) -> TokenLogprob:
    if not alternatives:
        return TokenLogprob(token, float(logprobs[token]))
    ids = top_k_ids(logprobs, min(alternatives, logprobs.size))
    best = ids[np.argsort(-logprobs[ids], kind="stable")[:alternatives]]
    # Arrays take a sixth of the memory of lists, and a long prompt's logprobs wait in memory.
    return TokenLogprob(token, float(logprobs[token]), array("i", best), array("f", logprobs[best]))
