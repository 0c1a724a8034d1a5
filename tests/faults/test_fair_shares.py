"""Tenants that compete for the slots and the queue, and the answers that give way."""

import threading
import time

import pytest

from tests.support.http_client import COMPLETIONS, Call
from tests.support.servers import TIMEOUT, eventually, text_of, tokens_of
from tests.support.shared_server import continuation, mixing
from tests.support.tenants import bearer
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import TOKEN_CAPABILITIES, Capability


@pytest.mark.parametrize("max_queue", [0, 64])
def test_a_flood_at_the_highest_priority_delays_another_tenant_by_one_step(shared, max_queue):
    served = shared(settings={"max_queue": max_queue})
    served.runner.next_token = mixing
    served.runner.pause()
    flood = [served.start("a", [n], 12, priority=2**31 - 1) for n in range(100)]
    eventually(lambda: sum(call.done() for call in flood) == 100 - 4 - max_queue)
    other = served.start("b", [200], 1)
    eventually(lambda: served.model.backend.last_job.prompt_ids == (200,))
    served.runner.allow_step()  # The engine had already begun this one.
    served.runner.allow_step()
    assert tokens_of(other) == continuation([200], 1)

    served.runner.resume()
    eventually(lambda: sum(call.done() for call in flood) >= 100 - 4 - max(max_queue - 1, 0))
    turned_away = [call for call in flood if call.done() and call.code().name != "OK"]
    assert {dict(call.trailing_metadata())["tokenwire-retry"] for call in turned_away} == {"safe"}
    answers = {n: tokens_of(call) for n, call in enumerate(flood) if call not in turned_away}
    assert len(answers) == 4 + max(max_queue - 1, 0)
    assert answers == {n: continuation([n], 12) for n in answers}
    assert served.metrics()("tokenwire_preemptions_total") == 1


@pytest.mark.parametrize("slots", [1, 3])
def test_endless_answers_get_tokens_in_proportion_to_the_shares(shared, slots):
    served = shared(a={"share": 3}, slots=slots, context_length=2**14)
    served.runner.pause()
    calls = [served.start(tenant, [ord(tenant)], 10_000) for tenant in "bbbbaaaa"]
    served.server.wait_for_load(slots, 8 - slots)

    def outputs():
        scrape = served.metrics()
        return [
            scrape("tokenwire_tokens_total", gen_ai_token_type="output", tenant=t) for t in "ab"
        ]

    served.runner.next_token = lambda _: time.sleep(0.0002) or 300  # This lets the readers keep up.
    served.runner.resume()
    of_a, of_b = eventually(lambda: sum(counts := outputs()) > 4000 and counts)
    assert of_a / of_b == pytest.approx(3, rel=0.1)
    for call in calls:
        call.cancel()


REQUESTS = {
    "sampled": {
        "sampling": {"temperature": 9, "seed": 3, "frequency_penalty": 1},
        "output": {"logprobs": 2, "prompt_logprobs": 1, "echo": True},
    },
    "constrained": {
        "sampling": {"temperature": 9, "seed": 3},
        "constraint": {"regex": "([0-9]{3} is followed by )*"},
    },
    "choices": {"sampling": {"temperature": 9, "seed": 3}, "n": 2},
}


def whole_answer(chunks):
    """Return all that the caller learns of each choice, however it was cut into chunks."""
    answers = {}
    for chunk in chunks:
        own = answers.setdefault(chunk.index, pb.GenerateResponse())
        text = own.text + chunk.text
        own.MergeFrom(chunk)
        own.text = text
        for name in ("start", "timing", "progress", "usage"):
            own.ClearField(name)
    return answers, chunk.usage


@pytest.mark.parametrize("kind", REQUESTS)
@pytest.mark.parametrize("steps_between", [1, 9], ids=["in-prefill", "in-decode"])
def test_a_preempted_answer_loses_nothing(shared, kind, steps_between):
    served = shared(slots=3, batch_tokens=16, speculation=True)
    served.runner.next_token = mixing
    prompt, fields = list(range(300, 340)), REQUESTS[kind]
    expected = whole_answer(served.start("a", prompt, 80, cache_salt="alone", **fields))

    served.runner.pause()
    ahead = [served.start("a", priority=1) for _ in range(3 - fields.get("n", 1))]
    served.server.wait_for_load(len(ahead))
    call = served.start("a", prompt, 80, **fields)
    served.server.wait_for_load(3)
    for _ in range(3):
        for _ in range(steps_between):
            served.runner.allow_step()
        other = served.start("b", [200], 1)
        eventually(lambda: served.model.backend.last_job.prompt_ids == (200,))
        served.step_until(lambda: served.model.backend.last_job.prompt_ids != (200,))
        assert text_of(other)
    served.runner.resume()
    assert whole_answer(call) == expected
    assert served.metrics()("tokenwire_preemptions_total") == 3


def test_a_prefill_that_keeps_nothing_is_not_preempted_for_ever(shared):
    """A prompt whose logprobs are wanted is computed from its start after each preemption."""
    served = shared(slots=2, batch_tokens=16, context_length=2**16)
    served.runner.pause()
    older = served.start("a", max_tokens=60_000)
    served.server.wait_for_load(1)
    call = served.start("a", [300] * 60, 1, output={"prompt_logprobs": 0})
    served.server.wait_for_load(2)
    totals = served.server.server.telemetry.totals
    for _ in range(30):
        other = served.start("b", [200], 1)
        eventually(lambda: served.model.backend.last_job.prompt_ids == (200,))
        served.step_until(lambda: totals.running + totals.waiting < 3)
        if totals.tokens.of("a").input > 60:
            break
        assert text_of(other)
    assert totals.tokens.of("a").input > 60
    served.runner.resume()
    assert sum(len(chunk.prompt_logprobs) for chunk in call) == 60
    older.cancel()


class HeldHook:
    """An `on_output` hook that passes one token for each permit."""

    permits = threading.Semaphore(0)

    def on_output(self, text, last):
        assert text == "!" or self.permits.acquire(timeout=TIMEOUT)
        return text


def test_an_answer_whose_hook_lags_behind_the_engine_gives_up_its_slot_too(shared):
    served = shared(slots=2, settings={"extension": [f"{__name__}:HeldHook"]})
    served.model.script([200], "!")
    flood = [served.start("a", max_tokens=50) for _ in range(2)]
    eventually(lambda: served.runner.computed_tokens >= 100)
    other = served.start("b", [200], 1)
    served.server.wait_for_load(2, 1)
    while served.model.backend.last_job.prompt_ids == (7,):
        HeldHook.permits.release()
        time.sleep(0.01)
    assert text_of(other) == "!"
    assert served.metrics()("tokenwire_preemptions_total") == 1
    HeldHook.permits.release(100)
    assert list(map(text_of, flood)) == ["a" * 50] * 2


def test_a_list_gets_its_share_of_the_slots_beside_a_full_queue(shared):
    served = shared(settings={"max_queue": 8})
    served.runner.pause()
    flood = [served.start("a") for _ in range(12)]
    served.server.wait_for_load(4, 8)
    listed = Call(served.server, COMPLETIONS, {"prompt": [[200]] * 9}, bearer("b"))
    eventually(lambda: sum(call.done() for call in flood) == 4)
    eventually(lambda: served.metrics()("tokenwire_preemptions_total") == 2)
    served.runner.resume()
    assert len(listed.json["choices"]) == 9


def test_an_engine_that_cannot_resume_gives_its_next_slot_to_the_other_tenant(shared):
    served = shared(slots=1, capabilities=TOKEN_CAPABILITIES - {Capability.RESUME})
    served.runner.pause()
    calls = []
    for token, tenant in enumerate("aaab", 300):
        calls.append(served.start(tenant, [token], 100))
        served.server.wait_for_load(1, len(calls) - 1)
    served.runner.resume()
    assert [len(tokens_of(call)) for call in calls] == [100] * 4
    starts = [batch[0].token_ids[0] for batch in served.runner.batches if not batch[0].start]
    assert starts == [300, 303, 301, 302]


def test_a_drain_finishes_a_preempted_answer(shared):
    served = shared(slots=2)
    served.runner.pause()
    begun = [served.start("a", max_tokens=5) for _ in range(2)]
    served.server.wait_for_load(2)
    begun.append(served.start("b", [200], 5))
    eventually(lambda: served.model.backend.last_job.prompt_ids == (200,))
    waiting = served.start("a")
    served.server.wait_for_load(2, 2)
    served.server.signal()
    assert waiting.code().name == "UNAVAILABLE"
    served.runner.resume()
    assert list(map(text_of, begun)) == ["aaaaa"] * 3
