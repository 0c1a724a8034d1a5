"""The batch loop with no server around it, over models that are plain functions."""

import zlib
from dataclasses import replace

from tests.support.scripted import COSTS, HybridScriptedRunner, PagedScriptedRunner, ScriptedRunner
from tokenwire_backends import Job, LoadOptions, Sampling
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner
from tokenwire_backends.runtime.loop import BatchLoop
from tokenwire_backends.runtime.sequence import Sequence
from tokenwire_backends.runtime.sizing import Sizes, WindowSizes

VOCAB = 50
OPENING = list(range(10, 50))


def mixing(ids):
    """Pick a token that depends on every token so far, so that any mix-up of the cache shows."""
    return zlib.crc32(bytes(ids)) % VOCAB


def mostly_copying(ids):
    """Pick tokens so that draft tokens are often right, and sometimes wrong."""
    return ids[-7] if len(ids) > 7 and mixing(ids) > 3 else mixing(ids)


def new_loop(
    model=mixing,
    *,
    slots=4,
    cache_tokens=900,
    batch_tokens=256,
    options=None,
    costs=COSTS,
    paged=False,
    threads=None,
    window_tokens=None,
    **kind,
):
    """With a `window`, a paged runner has a pool of `window_tokens`, or one like its other."""
    sliding = None
    if paged and kind.get("window"):
        sliding = WindowSizes(window=kind["window"], bytes_per_token=1)
        tokens = max(window_tokens or cache_tokens, sliding.tokens_for(1, batch_tokens))
        sliding = replace(sliding, cache_tokens=min(tokens, cache_tokens))
    sizes = Sizes(
        context_length=100,
        slots=slots,
        cache_tokens=cache_tokens,
        batch_tokens=batch_tokens,
        sliding=sliding,
    )
    if not paged:
        runner = ScriptedRunner(sizes, VOCAB, model, **kind)
    elif kind.get("can_truncate", True):
        runner = PagedScriptedRunner(sizes, VOCAB, model)
    else:
        runner = HybridScriptedRunner(sizes, VOCAB, model, spare_slots=kind.get("spare_slots", 4))
    options = LoadOptions(model="", **options or {})
    return BatchLoop(HostSamplingRunner(runner), options, costs, threads), runner


def sequence(prompt, max_tokens=1, **fields):
    sampling = Sampling(temperature=0)
    return Sequence.of(
        Job(prompt_ids=tuple(prompt), sampling=sampling, max_tokens=max_tokens, **fields)
    )


def finish(loop, *sequences):
    for job in sequences:
        loop.add(job)
    while not loop.idle:
        loop.step()
    assert not loop.runner.model.violations
    return [job.cached_tokens for job in sequences]
