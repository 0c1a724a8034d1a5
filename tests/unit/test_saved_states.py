"""The prefix cache across the turns of a chat, on engines that cannot go back to any token."""

import random

import pytest

from tests.support.batch_loops import finish, mixing, new_loop, sequence

# These tokens are beyond the model's vocabulary, so that no answer ends early.
START, END, THINK = 100, 101, 102
KINDS = {
    "recurrent": {"can_truncate": False},
    "hybrid": {"can_truncate": False, "shares_blocks": True},
    "paged hybrid": {"can_truncate": False, "paged": True},
    "sliding window": {"window": 8},
    "paged window": {"window": 8, "paged": True},
    "paged hybrid with a window": {"can_truncate": False, "window": 8, "paged": True},
}


@pytest.fixture(params=KINDS)
def engine(request):
    return {"cache_tokens": 100_000, "spare_slots": 16} | KINDS[request.param]


def text(seed, length):
    return random.Random(seed).choices(range(50), k=length)


def message(tokens):
    return [START, 1, *tokens, END]


def reply(history, *, marked=True):
    """Return a job whose generation prompt ends in tokens that no history has."""
    ending_ids = frozenset({END} if marked else ())
    return sequence([*history, START, 1, THINK, 2], max_tokens=6, ending_ids=ending_ids)


def assert_exact(job):
    assert all(job.ids[n] == mixing(job.ids[:n]) for n in range(job.answer_start, len(job.ids)))


@pytest.mark.parametrize("marked", [True, False])
def test_a_turn_computes_only_the_last_exchange_although_the_answer_is_rewritten(engine, marked):
    loop, runner = new_loop(**engine)
    history, known = [], 0
    for turn in range(10):
        history += message(text(turn, 20))
        job, steps = reply(history, marked=marked), len(runner.batches)
        [cached] = finish(loop, job)
        # From the second answer on, the history shows which part of its header will stay.
        assert cached >= (known - 5 if not marked else known + 2 * (turn > 1))
        assert len(runner.batches) - steps <= 6 + (not runner.can_truncate)
        assert_exact(job)
        known = len(history)
        history += message(job.ids[-3:])


@pytest.mark.parametrize("together", [True, False])
def test_as_many_conversations_as_slots_all_hit_with_one_spare_slot_each(engine, together):
    loop, _ = new_loop(**engine | {"slots": 16})
    histories = [message(text("system", 70)) for _ in range(16)]
    known = [0] * 16
    for turn in range(4):
        for index, history in enumerate(histories):
            history += message(text(f"{index} {turn}", 20))
        jobs = [reply(history) for history in histories]
        for group in [jobs] if together else [[job] for job in jobs]:
            finish(loop, *group)
        for index, job in enumerate(jobs):
            assert job.cached_tokens >= known[index]
            assert_exact(job)
            known[index] = len(histories[index])
            histories[index] += message(job.ids[-3:])


def test_a_long_conversation_keeps_few_states_and_survives_a_rewritten_tool_loop(engine):
    loop, runner = new_loop(**engine | {"spare_slots": 100})
    history, ends = [], []
    for turn in range(64):
        history += message(text(turn, 17))
        ends.append(len(history))
        finish(loop, reply(history))
    assert sum(map(bool, runner.slots.values())) <= 12
    for calls in (1, 3, 8, 20):
        change = ends[-1 - calls]
        [cached] = finish(loop, sequence([*history[:change], 3]))
        assert change - cached <= len(history) - change


def test_the_second_conversation_finds_the_system_prompt(engine):
    loop, _ = new_loop(**engine)
    system = message(text("system", 100))
    cached = [finish(loop, reply(system + message(text(own, 30))))[0] for own in range(3)]
    assert cached == [0, len(system), len(system)]


def test_a_prompt_saves_its_state_where_it_branched_off_another(engine):
    loop, _ = new_loop(**engine)
    cached = [finish(loop, sequence(text(0, 100) + text(own, 50), 2))[0] for own in range(1, 4)]
    assert cached[2] >= 90


def test_a_second_question_about_a_long_document_recomputes_only_its_end(engine):
    loop, _ = new_loop(**engine, batch_tokens=256)
    cached = [finish(loop, sequence(text(0, 1100) + text(own, 60), 2))[0] for own in (1, 2)]
    assert cached[1] == 3 * 256


def test_a_state_that_cannot_be_saved_costs_no_request(engine, monkeypatch, caplog):
    loop, runner = new_loop(**engine)
    monkeypatch.setattr(runner, "copy", None)
    job = reply(message(text(0, 40)))
    finish(loop, job)
    assert job.generated == 6
    assert "a state could not be saved" in caplog.text
    assert loop.cache.pools[0].used == -(-(len(job.ids) - 1) // runner.block_size)
