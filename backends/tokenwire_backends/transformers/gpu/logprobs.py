"""Logprobs on the device, of which only those that were asked for come back."""

import torch

from tokenwire_backends.interface import LEAST_LOGPROB


class DeviceLogprobs:
    def __init__(self, logits: torch.Tensor, alternatives: int) -> None:
        """Compute logprobs from the raw logits, before the sampler changes them."""
        self._logprobs = logits.log_softmax(1).clamp_(min=LEAST_LOGPROB)
        self._best_ids = _best_ids(self._logprobs, min(alternatives, logits.shape[1]))

    def download(self, tokens: torch.Tensor) -> list[tuple[list[int], list[float]]]:
        """Return each row's ids and their logprobs: its own token, and then the likeliest."""
        ids = torch.cat([tokens[:, None], self._best_ids], dim=1)
        logprobs = self._logprobs.gather(1, ids.clamp(min=0))
        return list(zip(ids.tolist(), logprobs.tolist(), strict=True))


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
