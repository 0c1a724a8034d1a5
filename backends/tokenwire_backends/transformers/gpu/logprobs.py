"""Logprobs on the device, of which only those that were asked for come back."""

import math
from array import array

import torch

from tokenwire_backends.errors import JobFailed
from tokenwire_backends.interface import LEAST_LOGPROB, Score


class DeviceLogprobs:
    def __init__(self, logits: torch.Tensor, alternatives: int) -> None:
        """Take the raw logits, before the sampler changes them."""
        self._logprobs = logits.log_softmax(1).clamp_(min=LEAST_LOGPROB)
        self._best_ids = _best_ids(self._logprobs, min(alternatives, logits.shape[1]))

    def download(self, tokens: torch.Tensor) -> list[Score]:
        """Return the logprob of one token in each row, with the most alternatives of any."""
        ids = torch.cat([tokens[:, None], self._best_ids], dim=1)
        logprobs = self._logprobs.gather(1, ids.clamp(min=0))
        return [
            Score(row_ids[0], row[0], array("i", row_ids[1:]), array("f", row[1:]))
            for row_ids, row in zip(ids.tolist(), logprobs.tolist(), strict=True)
        ]


def narrowed(score: Score, alternatives: int) -> Score:
    """Keep as many alternatives as one job asks for."""
    if score.logprob is None or math.isnan(score.logprob):
        raise JobFailed("the model gave a logit that is not finite")
    best_ids, best_logprobs = score.best_ids[:alternatives], score.best_logprobs[:alternatives]
    return Score(score.token_id, score.logprob, best_ids, best_logprobs)


def _best_ids(logprobs: torch.Tensor, count: int) -> torch.Tensor:
    """Of tokens that tie, as they often do in 16 bits, the lower id comes first, as in `argmax`."""
    ids = torch.arange(logprobs.shape[1], device=logprobs.device)
    if not count:
        return ids.new_empty(len(logprobs), 0)
    # The bits of a positive float rise with its value.
    keys = logprobs.abs().view(torch.int32).long().bitwise_left_shift_(32).bitwise_or_(ids)
    return keys.topk(count, largest=False).indices
