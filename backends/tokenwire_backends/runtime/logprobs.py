"""Logprobs from a row of raw logits."""

from array import array

import numpy as np

from tokenwire_backends.interface import LEAST_LOGPROB, TokenLogprob
from tokenwire_backends.runtime.sampler import Logits, finite, top_k_ids


def token_logprob(logits: Logits, token: int, alternatives: int) -> TokenLogprob:
    """Return a token's logprob and its likeliest alternatives. `logits` is overwritten."""
    ids = top_k_ids(logits, alternatives) if alternatives else np.empty(0, int)
    best = ids[np.argsort(-logits[ids], kind="stable")[:alternatives]]
    logits -= finite(logits.max())
    wanted = logits[np.append(best, token)]
    wanted -= np.log(np.exp(logits, out=logits).sum())
    *others, own = np.maximum(wanted, LEAST_LOGPROB).tolist()
    if not alternatives:
        return TokenLogprob(token, own)
    # Arrays take a sixth of the memory of lists, and a long prompt's logprobs wait in memory.
    return TokenLogprob(token, own, array("i", best.tolist()), array("f", others))
