"""The host's sampler for a whole batch at once, in tensor operations.

It applies the same steps to the same noise, so it draws the same tokens. Nothing here waits for the
device: the host prepares the noise and the masks while the forward pass is still running.
"""

from array import array
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from tokenwire_backends.interface import Job
from tokenwire_backends.runtime.sampler import GUMBEL_BLOCK, noise_bits
from tokenwire_backends.transformers.gpu.cuda import upload

NO_TOKEN = -1  # This marks a row whose best logit is not finite.
_SORTED_ROWS = 32  # Sorting takes many times the memory of the rows.


class Row(NamedTuple):
    """All that decides one token, besides its logits."""

    job: Job
    position: int  # This many tokens of the answer come before this one.
    # These two are given only if a penalty reads them. They may repeat an id.
    seen_ids: Collection[int] = ()
    answer_ids: Collection[int] = ()
    allowed: bytes = b""  # A constraint gives one bit for each token.
    forced: int | None = None
    banned_ids: Collection[int] = ()  # These are banned at this position, besides the job's.


def sample(logits: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
    """Return each row's token, or `NO_TOKEN`. `logits` is float32, and is overwritten."""
    _adjust(logits, rows)
    best, tokens = logits.max(dim=1)
    if any(row.job.sampling.temperature for row in rows):
        settings = [row.job.sampling for row in rows]
        columns = [(each.temperature, each.top_p, each.min_p) for each in settings]
        temperature, top_p, min_p = upload(np.array(columns, float), logits.device).split(1, dim=1)
        greedy, width = temperature == 0, logits.shape[1]
        top_k = [each.top_k if each.temperature and each.top_k < width else 0 for each in settings]
        ranked_ids = _keep_top_k(logits, top_k) if any(top_k) else None
        logits -= best[:, None]
        weights = logits.div_(temperature.float().masked_fill(greedy, 1)).exp_()

        # The best token weighs 1, so each filter comes down to a least weight.
        least = min_p.float()
        nucleus = [i for i, each in enumerate(settings) if each.temperature and each.top_p < 1]
        if with_top_k := [index for index in nucleus if top_k[index]]:
            _raise_to_nucleus(least, weights, top_p, with_top_k, ranked_ids)
        unranked = [index for index in nucleus if not top_k[index]]
        for start in range(0, len(unranked), _SORTED_ROWS):
            _raise_to_nucleus(least, weights, top_p, unranked[start : start + _SORTED_ROWS], None)
        tokens = tokens.where(greedy[:, 0], _draw(weights.masked_fill_(weights < least, 0), rows))
    tokens.masked_fill_(~best.isfinite(), NO_TOKEN)
    if forced := [(index, row.forced) for index, row in enumerate(rows) if row.forced is not None]:
        places, ids = upload(np.array(forced), logits.device).unbind(1)
        tokens[places] = ids
    return tokens


class _Entries:
    """Some of a batch's logits, each with a value."""

    def __init__(self) -> None:
        self._ids, self._values = array("q"), array("f")
        self._rows: list[int] = []
        self._counts: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._ids)

    def add(self, row: int, ids: Collection[int], values: float | Collection[float]) -> None:
        self._rows.append(row)
        self._counts.append(len(ids))
        self._ids.extend(ids)
        self._values.extend(
            array("f", [values]) * len(ids) if isinstance(values, int | float) else values
        )

    def upload(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return their places in the flattened `logits`, and their values."""
        places = np.repeat(self._rows, self._counts) * logits.shape[1] + self._ids
        return upload(places, logits.device), upload(self._values, logits.device)


def _adjust(logits: torch.Tensor, rows: Sequence[Row]) -> None:
    """Apply bias, masks and penalties in place."""
    bias, repetition, frequency, presence = (_Entries() for _ in range(4))
    for index, (job, position, seen_ids, answer_ids, _, _, banned_here) in enumerate(rows):
        sampling = job.sampling
        if sampling.logit_bias:
            bias.add(index, sampling.logit_bias, sampling.logit_bias.values())
        banned = job.banned_ids | job.ending_ids if position < job.min_tokens else job.banned_ids
        if banned := banned.union(banned_here):
            bias.add(index, banned, -torch.inf)
        if seen_ids:
            repetition.add(index, seen_ids, sampling.repetition_penalty)
        if answer_ids:
            frequency.add(index, answer_ids, -sampling.frequency_penalty)
            presence.add(index, answer_ids, -sampling.presence_penalty)

    flat = logits.view(-1)
    if bias:
        flat.index_add_(0, *bias.upload(logits))
    if masked := [index for index, row in enumerate(rows) if row.allowed]:
        _mask(logits, masked, bytearray().join(row.allowed for row in rows))
    # An id that repeats is added again, but assigned only once.
    if repetition:
        places, penalty = repetition.upload(logits)
        old = flat[places]
        flat[places] = torch.where(old > 0, old / penalty, old * penalty)
    if frequency:
        flat.index_add_(0, *frequency.upload(logits))
        places, penalty = presence.upload(logits)
        flat[places] += penalty


def _mask(logits: torch.Tensor, rows: list[int], allowed: bytearray) -> None:
    index = upload(rows, logits.device)
    packed = upload(np.frombuffer(allowed, np.uint8), logits.device).view(len(rows), -1, 1)
    bits = packed >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    logits[index] = logits[index].masked_fill_(
        bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf
    )


def _keep_top_k(logits: torch.Tensor, top_k: list[int]) -> torch.Tensor:
    """Mask what is below each row's k-th logit. Return the ids of the best, in order."""
    ranked, ids = logits.topk(max(top_k))
    k = upload(top_k, logits.device)[:, None]
    least = ranked.gather(1, (k - 1).clamp(min=0)).masked_fill(k == 0, -torch.inf)
    logits.masked_fill_(logits < least, -torch.inf)
    return ids


def _raise_to_nucleus(
    least: torch.Tensor,
    weights: torch.Tensor,
    top_p: torch.Tensor,
    rows: list[int],
    ranked_ids: torch.Tensor | None,
) -> None:
    """Raise `least` to the smallest weight in the top-p nucleus of each of `rows`.

    Tokens beyond `ranked_ids` weigh nothing or tie with the last, so they need no sorting.
    """
    index = upload(rows, weights.device)
    own = weights[index]
    ranked = (
        own.sort(descending=True)[0] if ranked_ids is None else own.gather(1, ranked_ids[index])
    )
    mass = top_p[index] * own.sum(1, keepdim=True)
    last = (ranked.cumsum(1, dtype=torch.float64) < mass).sum(1, keepdim=True)
    least[index] = least[index].maximum(ranked.gather(1, last.clamp(max=ranked.shape[1] - 1)))


def _draw(weights: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
    """Draw each row's token by two-level Gumbel-max sampling, as the host's `draw` does."""
    blocks = pad(weights, (0, -weights.shape[1] % GUMBEL_BLOCK)).view(len(rows), -1, GUMBEL_BLOCK)
    count = GUMBEL_BLOCK + blocks.shape[1]
    data = bytearray().join(
        noise_bits(job.sampling.seed, job.choice, position, count) for job, position, *_ in rows
    )
    bits = upload(np.frombuffer(data, "<i4"), weights.device).view(len(rows), count)
    noise = -(((bits.long() & 0xFFFFFFFF).double() + 0.5) / 2**32).log()
    block = (blocks.sum(2) / noise[:, GUMBEL_BLOCK:]).argmax(1)
    inside = blocks.take_along_dim(block[:, None, None], dim=1)[:, 0]
    return block * GUMBEL_BLOCK + (inside / noise[:, :GUMBEL_BLOCK]).argmax(1)
