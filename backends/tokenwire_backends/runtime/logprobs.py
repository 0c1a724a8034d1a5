"""Logprobs from a row of raw logits."""

from array import array

import numpy as np

from tokenwire_backends.interface import LEAST_LOGPROB, TokenLogprob
from tokenwire_backends.runtime.sampler import Logits, finite, top_k_ids


def token_logprob(logits: Logits, token: int, alternatives: int) -> TokenLogprob:
    """Return a token's logprob and its likeliest alternatives. `logits` is overwritten."""
    logits -= finite(logits.max())
    logits -= np.log(np.exp(logits).sum())
    logprobs = np.maximum(logits, LEAST_LOGPROB, out=logits)
    if not alternatives:
        return TokenLogprob(token, float(logprobs[token]))
    ids = top_k_ids(logprobs, min(alternatives, logprobs.size))
    best = ids[np.argsort(-logprobs[ids], kind="stable")[:alternatives]]
    # Arrays take a sixth of the memory of lists, and a long prompt's logprobs wait in memory.
    return TokenLogprob(token, float(logprobs[token]), array("i", best), array("f", logprobs[best]))
