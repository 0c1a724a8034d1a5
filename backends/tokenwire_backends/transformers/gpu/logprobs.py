"""Logprobs on the device, of which only those that were asked for come back."""

import math
from array import array

import torch

from tokenwire_backends.errors import JobFailed
from tokenwire_backends.interface import LEAST_LOGPROB, TokenLogprob


class DeviceLogprobs:
    def __init__(self, logits: torch.Tensor, alternatives: int) -> None:
        """Compute logprobs from the raw logits, before the sampler changes them."""
        self._logprobs = logits.log_softmax(1).clamp_(min=LEAST_LOGPROB)
        self._best_ids = _best_ids(self._logprobs, min(alternatives, logits.shape[1]))

    def download(self, tokens: torch.Tensor) -> list[TokenLogprob]:
        """Return the logprob of one token in each row, with the most alternatives of any."""
        ids = torch.cat([tokens[:, None], self._best_ids], dim=1)
        logprobs = self._logprobs.gather(1, ids.clamp(min=0))
        return [
            TokenLogprob(row_ids[0], row[0], array("i", row_ids[1:]), array("f", row[1:]))
            for row_ids, row in zip(ids.tolist(), logprobs.tolist(), strict=True)
        ]


def narrowed(entry: TokenLogprob, alternatives: int) -> TokenLogprob:
    """Keep as many alternatives as one job asks for."""
    if entry.logprob is None or math.isnan(entry.logprob):
        raise JobFailed("the model gave a logit that is not finite")
    best_ids, best_logprobs = entry.best_ids[:alternatives], entry.best_logprobs[:alternatives]
    return TokenLogprob(entry.token_id, entry.logprob, best_ids, best_logprobs)


def _best_ids(logprobs: torch.Tensor, count: int) -> torch.Tensor:
    """Return the ids of the `count` likeliest tokens in each row.

    Of tokens that tie, as they often do in 16 bits, the lower id comes first, as in `argmax`.
    """
    ids = torch.arange(logprobs.shape[1], device=logprobs.device)
    if not count:
        return ids.new_empty(len(logprobs), 0)
    # The bits of a positive float rise with its value.
    keys = logprobs.abs().view(torch.int32).long().bitwise_left_shift_(32).bitwise_or_(ids)
    return keys.topk(count, largest=False).indices
