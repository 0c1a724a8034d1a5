"""Sampling on the device against sampling on the host, each under the whole batch loop."""

import zlib
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.stand_ins import waits_for_device
from tests.support.tiny_models import VOCAB_SIZE
from tokenwire_backends import Job, JobFailed, LoadOptions, Sampling
from tokenwire_backends.interface import Bans
from tokenwire_backends.runtime.costs import StepCosts
from tokenwire_backends.runtime.host_sampling import HostSamplingRunner
from tokenwire_backends.runtime.loop import BatchLoop
from tokenwire_backends.runtime.runner import Scheduled, Segment
from tokenwire_backends.runtime.sequence import Sequence
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.gpu.runner import DeviceSamplingRunner
from tokenwire_backends.transformers.model import TorchModel
from tokenwire_server.constraints.constraint import ConstraintCompiler

END, POISON = 2, 7
CHEAP_DRAFTS = StepCosts({1: 1, 4: 1.01, 16: 1.02})
GRAMMARS = [r"start: /[a-z ]{9,40}/", r'start: "the License " /[0-9]{2}/ " the License"']


class Copier(TorchModel):
    """A model whose logits depend on the whole history and often tie.

    They favour a repeat, so draft tokens pay off.
    """

    sizes = Sizes(context_length=128, slots=8, cache_tokens=1024, batch_tokens=24)

    def __init__(self, device):
        self._device, self._slots = device, {}

    def resize(self, sizes):
        raise NotImplementedError

    def memory(self):
        raise NotImplementedError

    def copy(self, source, target, length):
        self._slots[target] = self._slots[source][:length]

    def logits(self, segments):
        rows = []
        for segment in segments:
            ids = self._slots.get(segment.slot, [])[: segment.start] + list(segment.token_ids)
            self._slots[segment.slot] = ids
            rows += [self._row(ids[: len(ids) - n]) for n in reversed(range(segment.logit_rows))]
        return torch.tensor(np.reshape(rows, (-1, VOCAB_SIZE)), device=self._device).float()

    def _row(self, ids):
        random = np.random.default_rng(zlib.crc32(np.array(ids)))
        row = (random.standard_normal(VOCAB_SIZE) * 16).round() / 8
        row[ids[-3:][0]] += 9
        row[END] += 4
        row[POISON] = np.nan if ids[0] == POISON else row[POISON]
        return row


def outcomes(runner, jobs):
    loop = BatchLoop(runner, LoadOptions(model=""), CHEAP_DRAFTS)
    results = {}
    for job in jobs:
        sequence = Sequence.of(replace(job, constraint=job.constraint and job.constraint.copy()))
        results[sequence] = {"ids": [], "scores": [], "failed": False}
        loop.add(sequence)
    while not loop.idle:
        for sequence, step in loop.step():
            if isinstance(step, JobFailed):
                results[sequence]["failed"] = True
            else:
                results[sequence]["ids"] += step.token_ids
                results[sequence]["scores"] += [*step.prompt_scores, *step.scores]
    return list(results.values()), loop.stats()


def assert_same_as_host(device, jobs):
    actual, stats = outcomes(DeviceSamplingRunner(Copier(device)), jobs)
    expected, _ = outcomes(HostSamplingRunner(Copier(torch.device("cpu"))), jobs)
    for ours, hosts in zip(actual, expected, strict=True):
        assert (ours["ids"], ours["failed"]) == (hosts["ids"], hosts["failed"])
        for one, other in zip(ours["scores"], hosts["scores"], strict=True):
            assert [one.token_id, *one.best_ids] == [other.token_id, *other.best_ids]
            logprobs = [other.logprob, *other.best_logprobs]
            assert [one.logprob, *one.best_logprobs] == pytest.approx(logprobs, abs=1e-4)
    return actual, stats


@pytest.fixture(scope="module")
def grammar(sentence_piece):
    return cache(ConstraintCompiler(sentence_piece, frozenset({END})).compile)


tokens = st.integers(10, VOCAB_SIZE - 1)
samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 0.1, 0.7, 1.0, 2.5]),
    top_k=st.sampled_from([0, 0, 1, 5, 40, VOCAB_SIZE - 1, VOCAB_SIZE + 1]),
    top_p=st.sampled_from([1.0, 0.05, 0.5, 0.9, 0.999]),
    min_p=st.sampled_from([0.0, 0.01, 0.3]),
    repetition_penalty=st.sampled_from([1.0, 0.7, 1.4]),
    # These values are exact in binary, so a tie stays a tie in whatever order they are added.
    frequency_penalty=st.sampled_from([0.0, 0.0, -0.5, 0.75]),
    presence_penalty=st.sampled_from([0.0, 0.0, -0.25, 1.5]),
    seed=st.integers(0, 2**64 - 1),
    logit_bias=st.dictionaries(tokens, st.sampled_from([-20.0, 3.0, 8.5]), max_size=3),
)
# These are dense enough to meet most answers.
BANS = Bans(
    first_ids=frozenset(range(300, VOCAB_SIZE, 2)),
    sequences=tuple((token, token + step) for token in range(300, 600) for step in (0, 1)),
)
jobs = st.builds(
    Job,
    prompt_ids=st.lists(tokens, min_size=1, max_size=30).map(tuple),
    sampling=samplings,
    max_tokens=st.integers(6, 24),
    min_tokens=st.sampled_from([0, 5]),
    ending_ids=st.just(frozenset({END})),
    banned_ids=st.frozensets(tokens, max_size=3),
    bans=st.sampled_from([Bans(), Bans(), BANS]),
    choice=st.integers(0, 3),
    constraint=st.sampled_from([None, None, *GRAMMARS]),
    logprobs=st.sampled_from([None, None, 0, 1, 5]),
    prompt_logprobs=st.sampled_from([None, None, 0, 3]),
)


@settings(max_examples=60)
@given(jobs=st.lists(jobs, min_size=1, max_size=8))
def test_any_batch_gets_the_tokens_and_logprobs_of_the_host(device, grammar, jobs):
    compiled = [replace(job, constraint=job.constraint and grammar(job.constraint)) for job in jobs]
    assert_same_as_host(device, compiled)


@pytest.mark.parametrize("lark", [None, GRAMMARS[0]])
def test_drafts_are_verified_under_penalties_and_masks(
    device, grammar, sentence_piece, monkeypatch, lark
):
    # On a busy machine, late masks could otherwise keep every draft from being verified.
    monkeypatch.setattr("tokenwire_server.constraints.constraint.DRAFT_WAIT_SECONDS", 60)
    prompt = tuple(sentence_piece.encode("of the work")[-3:] * 6)
    sampling = Sampling(temperature=1.2, frequency_penalty=0.5, repetition_penalty=1.1)
    job = Job(prompt_ids=prompt, sampling=sampling, max_tokens=30, ending_ids=frozenset({END}))
    job = replace(job, constraint=lark and grammar(lark), logprobs=2)
    _, stats = assert_same_as_host(device, [replace(job, choice=n) for n in range(2)])
    assert stats.accepted_drafts
    assert stats.rejected_drafts


def test_a_resumed_answer_goes_on_as_it_would_have(device):
    sampling = Sampling(seed=5, top_p=0.95, frequency_penalty=1.0, repetition_penalty=1.5)
    job = Job(prompt_ids=(300, 301), sampling=sampling, max_tokens=20)
    [whole], _ = outcomes(HostSamplingRunner(Copier(torch.device("cpu"))), [job])
    resumed = replace(job, resumed_ids=tuple(whole["ids"][:9]))
    [rest], _ = outcomes(DeviceSamplingRunner(Copier(device)), [resumed])
    assert rest["ids"] == whole["ids"][9:]


@pytest.mark.parametrize(
    "fault",
    [
        {"prompt_ids": (POISON,)},
        {"prompt_ids": (POISON,), "sampling": Sampling(temperature=0)},
        {"prompt_ids": (POISON, 300), "prompt_logprobs": 1},
        {"banned_ids": frozenset(range(VOCAB_SIZE))},
    ],
    ids=["sampled", "greedy", "prompt-logprobs", "all-banned"],
)
def test_a_row_with_no_finite_logit_fails_its_own_job_alone(device, fault):
    job = Job(prompt_ids=(300,), sampling=Sampling(top_k=5, top_p=0.9), max_tokens=5, logprobs=1)
    results, _ = assert_same_as_host(device, [job, replace(job, **fault), job])
    assert [result["failed"] for result in results] == [False, True, False]


def test_a_full_vocabulary_draws_the_same(device):
    """The vocabulary is as large as Qwen's, which is not a multiple of the block size."""
    logits = torch.randn(40, 151_936, generator=torch.Generator().manual_seed(0)) * 3
    samplings = [Sampling(seed=n, top_k=40 * (n % 8 == 0), top_p=0.9) for n in range(len(logits))]
    batch = [
        Scheduled(
            Sequence.of(Job(prompt_ids=(0,), sampling=each, max_tokens=1)), Segment(0, 0, [0], 1)
        )
        for each in samplings
    ]
    model = Copier(torch.device("cpu"))
    model.logits = lambda _: logits.clone()
    actual = DeviceSamplingRunner(model).sample(logits.to(device, copy=True), batch)
    assert actual == HostSamplingRunner(model).run(batch)


def test_the_host_waits_once_and_gets_only_what_was_asked_for(device, grammar, monkeypatch):
    class NoWaiting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not waits_for_device(func, args)
            return func(*args, **kwargs or {})

    downloads, to_list = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: downloads.append(t.numel()) or to_list(t))
    sampling = Sampling(top_k=9, top_p=0.9, repetition_penalty=1.2, logit_bias={5: 1})
    job = Job(prompt_ids=(300,), sampling=sampling, max_tokens=9)
    jobs = [job, replace(job, logprobs=4), replace(job, constraint=grammar(GRAMMARS[0]).copy())]
    batch = [Scheduled(Sequence.of(job), Segment(n, 0, [300], 1)) for n, job in enumerate(jobs)]
    with NoWaiting():
        results = DeviceSamplingRunner(Copier(device)).run(batch)
    assert [len(result.token_ids) for result in results] == [1, 1, 1]
    # The downloads are three tokens, and five ids with their logprobs.
    assert sorted(downloads) == [3, 5, 5]
