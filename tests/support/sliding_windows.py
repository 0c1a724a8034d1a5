"""A load that makes a model with a small sliding window free, share and reuse its blocks."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from tests.support.batch_loops import sequence
from tokenwire_backends.transformers import paged

CONTEXT = 256


def text(seed, length):
    return random.Random(seed).choices(range(300, 600), k=length)


def small_sizes():
    """Give a model short steps, and a pool for its windows that cannot hold a whole context."""
    choose_sizes = paged.choose_sizes

    def choose(*arguments, **keywords):
        sizes = choose_sizes(*arguments, **keywords)
        sliding = replace(sizes.sliding, cache_tokens=CONTEXT - 16)
        return replace(sizes, batch_tokens=32, sliding=sliding)

    return mock.patch.multiple(paged, choose_sizes=choose, growing=lambda sizes, *_: sizes)


def assert_long_sequences_are_right(loaded, reference, tolerance=2e-3):
    """Run chats that share a system prompt, and then their next turns, beside a repeating text."""
    loop = loaded.loop

    def run(*prompts):
        # The logprobs show a wrong block even where it does not change a token.
        jobs = [sequence(prompt, 20, logprobs=0) for prompt in prompts]
        logprobs = {job: [] for job in jobs}
        for job in jobs:
            loop.add(job)
        while not loop.idle:
            for job, step in loop.step():
                logprobs[job] += [each.logprob for each in step.scores]
        for job in jobs:
            rows = torch.tensor(reference.logits(job.ids[:-1])).log_softmax(-1)[
                job.answer_start - 1 :
            ]
            expected = rows[range(20), job.ids[job.answer_start :]]
            np.testing.assert_allclose(logprobs[job], expected, atol=tolerance)
        return jobs

    # Drafts come from the text that repeats.
    system = [1, *text("system", 100)]
    first, second, _ = run(system + text(1, 30), system + text(2, 5), text(3, 7) * 28)
    assert second.cached_tokens == len(system)
    run(prompt := first.ids[: first.answer_start - 3] + text(4, 70))
    [next_turn] = run(prompt[:-3] + text(5, 20))
    assert next_turn.cached_tokens >= len(prompt) - 9
