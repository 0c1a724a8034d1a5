"""When the batch loop drafts tokens and jumps forward, given what a step costs."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.support.batch_loops import OPENING, finish, mixing, new_loop, sequence
from tokenwire_backends.runtime.costs import StepCosts

CHEAP = StepCosts({1: 1, 4: 1.1, 16: 1.5})
DEAR = StepCosts({1: 1, 4: 3, 16: 11})


def test_a_draft_in_a_full_batch_costs_what_a_token_beyond_16_does(monkeypatch):
    """On llama.cpp, a token between 4 and 16 costs less than half as much as a later one."""
    milliseconds = {1: 11, 4: 30, 8: 35, 16: 44, 32: 92}
    monkeypatch.setattr(
        "tokenwire_backends.runtime.costs._time_step", lambda *given: milliseconds[given[2]]
    )
    costs = StepCosts.measure(new_loop()[0].runner)
    assert costs.of(24) / costs.of(16) == pytest.approx(68 / 44)


def test_a_long_history_makes_each_token_dearer(monkeypatch):
    def milliseconds(_, __, tokens, history):
        return 20 + tokens * (1 + history / 1000)

    monkeypatch.setattr("tokenwire_backends.runtime.costs._time_step", milliseconds)
    runner = new_loop(paged=True)[0].runner
    runner.sizes = replace(runner.sizes, context_length=32_768)
    assert StepCosts.measure(runner).of(5, 16_000) == pytest.approx(105 / 21, rel=0.01)


def test_a_doubtful_draft_is_not_taken_after_a_long_history():
    costs, drafts = StepCosts({1: 1, 4: 1.1, 16: 1.5}, attention_seconds=0.0005), []
    for length in (60, 700):
        loop, _ = new_loop(mixing, batch_tokens=512, costs=costs)
        finish(loop, sequence(random.Random(0).choices(range(50), k=length), 100))
        drafts.append(loop.stats().rejected_drafts)
    assert drafts[0] > 3 * (drafts[1] + 1)


def test_costs_are_interpolated_and_extended():
    costs = StepCosts({1: 0.02, 4: 0.026, 16: 0.086})
    assert [costs.of(n) for n in (1, 2, 4, 10, 32)] == pytest.approx([1, 1.1, 1.3, 2.8, 8.3])


def test_a_noisy_measurement_makes_a_token_neither_free_nor_a_whole_step():
    costs = StepCosts({1: 1, 4: 0.5, 16: 100})
    assert 0 < costs.of(2) - costs.of(1) < costs.of(6) - costs.of(5) < 1


def test_drafts_save_steps_where_the_answer_copies():
    loop, runner = new_loop(lambda ids: ids[-40], batch_tokens=512)
    job = sequence(OPENING, 60)
    finish(loop, job)
    assert job.ids == (OPENING * 3)[:100]
    assert len(runner.batches) < 15
    assert loop.stats().accepted_drafts == 60 - len(runner.batches)


def test_a_long_draft_is_taken_where_a_short_one_would_not_pay():
    """llama.cpp has such costs on some CPUs: its batched kernel starts to gain beyond 4 tokens."""
    costs = StepCosts({1: 1, 4: 3.6, 16: 7})
    loop, runner = new_loop(lambda ids: ids[-40], batch_tokens=512, costs=costs)
    job = sequence(OPENING, 200)
    finish(loop, job)
    assert job.ids == (OPENING * 6)[:240]
    assert sum(costs.of(len(batch[0].token_ids)) for batch in runner.batches[1:]) < 200 * 0.55


def test_drafting_backs_off_where_it_misses():
    loop, _ = new_loop(mixing, batch_tokens=512)
    finish(loop, sequence([0], 600))
    assert loop.stats().rejected_drafts < 30


def test_a_full_batch_takes_no_drafts():
    loop, _ = new_loop(lambda _: 1, slots=16, batch_tokens=512)
    finish(loop, *(sequence([own], 40) for own in range(16)))
    assert loop.stats().accepted_drafts == 0


def test_cheaper_tokens_get_more_drafts():
    def half_copying(ids):
        return ids[-40] if random.Random(len(ids)).random() < 0.7 else mixing(ids)

    drafted = []
    for costs in (CHEAP, DEAR):
        loop, _ = new_loop(half_copying, batch_tokens=512, costs=costs)
        finish(loop, sequence(OPENING, 200))
        drafted.append(loop.stats().accepted_drafts + loop.stats().rejected_drafts)
    assert drafted[0] > 3 * drafted[1]


@pytest.mark.parametrize(
    ("second", "options", "shares"),
    [
        ({"cache_salt": "a"}, {}, True),
        ({"cache_salt": "b"}, {}, False),
        ({}, {}, False),
        ({"cache_salt": "a", "adapter": "x"}, {}, False),
        ({"cache_salt": "a"}, {"no_prefix_cache": True}, False),
    ],
)
def test_an_earlier_answer_gives_drafts_only_to_its_own_salt(second, options, shares):
    # Both prompts get the same answer, in which no token occurs twice.
    loop, _ = new_loop(lambda ids: OPENING[len(ids) - 1], options=options)
    finish(loop, sequence([1], 40, cache_salt="a"))
    assert loop.stats().accepted_drafts == 0
    job = sequence([2], 40, **second)
    finish(loop, job)
    assert job.ids[1:] == OPENING
    accepted = loop.stats().accepted_drafts
    assert accepted > 25 if shares else accepted == 0


@pytest.mark.parametrize(("costs", "longest"), [(CHEAP, range(200, 220)), (DEAR, range(10, 14))])
def test_a_jump_is_as_long_as_eight_single_steps(costs, longest):
    always_forced = SimpleNamespace(prepare=lambda: None, forced=lambda: 7, accept=id, extend=id)
    loop, runner = new_loop(batch_tokens=512, costs=costs, options={"no_speculation": True})
    job = sequence([1], 500, constraint=always_forced)
    finish(loop, job)
    assert job.ids == [1, *[7] * 500]
    assert max(len(batch[0].token_ids) for batch in runner.batches) in longest
