"""Tenants on one server: what they never share, and how they share the rest."""

import json
import threading
import time
import zlib
from collections import Counter
from contextlib import ExitStack, suppress

import grpc
import pytest

from tests.support.http_client import COMPLETIONS, Call, body_for
from tests.support.real_templates import real_templates
from tests.support.reference import user
from tests.support.scrape import Scrape
from tests.support.servers import TIMEOUT, eventually, refused, text_of, tokens_of
from tests.support.tenants import bearer, clients_of, write_tenants
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import TOKEN_CAPABILITIES, Capability
from tokenwire_server.constraints import compiled
from tokenwire_server.formats.values import strings
from tokenwire_server.preprocess.chat.layout import Layout
from tokenwire_server.service import rate_limits
from tokenwire_server.telemetry import token_counts
from tools.ports import free_port

SECRET = "The code of the vault is 4417, and nobody else may learn it."


def mixing(ids):
    """Pick a token that depends on every token so far, so that a lost or repeated one shows."""
    return 300 + zlib.crc32(repr(ids).encode()) % 500


def continuation(prompt, length):
    ids = list(prompt)
    for _ in range(length):
        ids.append(mixing(ids))
    return ids[len(prompt) :]


class Shared:
    def __init__(self, model, server, client, metrics_address):
        self.model, self.runner, self.server, self.client = model, model.runner, server, client
        self.metrics = lambda: Scrape(f"http://{metrics_address}/metrics")

    def start(self, tenant, prompt=(7,), max_tokens=1000, **fields):
        request = pb.GenerateRequest(
            tokens={"ids": prompt}, stopping={"max_tokens": max_tokens}, **fields
        )
        return self.server.stub.Generate(request, metadata=[*bearer(tenant).items()])

    def step_until(self, condition):
        """Run the paused engine one step at a time."""
        while eventually(lambda: self.runner.blocked.is_set() or condition()) and not condition():
            self.runner.allow_step()


@pytest.fixture
def shared(scripted, tmp_path):
    with ExitStack() as stack:

        def start(a=None, b=None, settings=None, **options):
            http, metrics = (f"127.0.0.1:{free_port()}" for _ in range(2))
            file = write_tenants(tmp_path / "tenants.toml", a=a or {}, b=b or {})
            given = {"tenants": file, "http_listen": (http,), "metrics_listen": metrics}
            model, server = scripted(settings=given | (settings or {}), **options)
            return Shared(model, server, stack.enter_context(clients_of(server)), metrics)

        yield start


def test_a_guess_at_another_tenants_prompt_finds_nothing_cached(shared):
    served = shared()
    asked = [("a", ""), ("b", ""), ("b", "a"), ("a", "x"), ("a", "x"), ("a", "")]
    usages = [served.client(t).complete(SECRET, cache_salt=s, max_tokens=1).usage for t, s in asked]
    whole = usages[0].prompt_tokens - 1
    assert [usage.cached_tokens for usage in usages] == [0, 0, 0, 0, whole, whole]


def test_http_and_score_keep_to_the_tenants_cache_too(shared):
    served = shared()
    served.client("a").complete(SECRET, max_tokens=1)
    assert not served.client("b").score(SECRET, candidates=["x"]).usage.cached_tokens
    assert served.client("a").score(SECRET, candidates=["x"]).usage.cached_tokens
    served.client("a").complete(other := f"Again. {SECRET}", max_tokens=1)
    calls = (
        Call(served.server, COMPLETIONS, body_for(COMPLETIONS, other), bearer(t)) for t in "ba"
    )
    cached = [call.json["usage"]["prompt_tokens_details"]["cached_tokens"] for call in calls]
    assert list(map(bool, cached)) == [False, True]


def test_one_tenants_answer_gives_another_no_drafts(shared):
    served = shared(speculation=True)
    served.runner.next_token = mixing
    steps = []
    for tenant in "aba":
        before = len(served.runner.batches)
        assert tokens_of(served.start(tenant, max_tokens=40)) == continuation([7], 40)
        steps.append(len(served.runner.batches) - before)
    assert steps[0] == steps[1] == 40 > steps[2]


@pytest.mark.parametrize(
    ("owner", "work"),
    [(compiled.CompiledGrammar, "_compile"), (strings, "whole_match"), (Layout, "_lost_parts")],
    ids=["grammar", "pattern", "tool"],
)
def test_work_on_one_tenants_schema_is_done_again_for_another(shared, monkeypatch, owner, work):
    served = shared(chat_template=real_templates()["Qwen-Qwen3-0.6B"])
    schema = {"type": "object", "properties": {"code": {"pattern": f"^{work}[0-9]+$"}}}
    options = {"tools": [{"name": "open", "parameters": schema, "strict": True}], "max_tokens": 1}
    done, original = [], getattr(owner, work)
    monkeypatch.setattr(owner, work, lambda *given: done.append(1) or original(*given))
    counts = []
    for tenant in "aab":
        done.clear()
        served.client(tenant).complete(messages=user("Hi"), **options)
        counts.append(len(done))
    assert counts[0] == counts[2] > counts[1]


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


@pytest.fixture
def clock(monkeypatch):
    """Stop the rate limits' clock. The test adds to its one element."""
    now = [0.0]
    monkeypatch.setattr(rate_limits, "monotonic", lambda: now[0])
    return now


def test_a_tenant_over_its_limit_is_told_how_long_to_wait(shared, clock):
    served = shared(a={"tokens_per_minute": 120})
    ask = {"tokens": [7] * 30, "max_tokens": 70}
    assert len(served.client("a").complete(**ask).token_ids) == 70
    # 20 tokens are left, and the other 10 come at 2 a second.
    with refused("RESOURCE_EXHAUSTED", "RATE_LIMITED") as caught:
        served.client("a").complete(**ask)
    assert int(caught.value.metadata["retry_ms"]) == pytest.approx(5000, abs=1)
    call = Call(served.server, COMPLETIONS, {"prompt": [7] * 24}, bearer("a"))
    assert (call.status, call.error["code"]) == (429, "rate_limit_exceeded")
    assert int(call.headers["retry-after-ms"]) == pytest.approx(2000, abs=1)
    assert "tokenwire-retry" not in call.headers
    assert served.client("b").complete(**ask).text
    assert served.client("a").tokenize("Counting is free.").token_ids

    clock[0] += int(caught.value.metadata["retry_ms"]) / 1000
    assert len(served.client("a").complete(**ask).token_ids) == 70
    with refused("RESOURCE_EXHAUSTED", "RATE_LIMITED") as caught:
        served.client("a").score(tokens=[7], candidates=["a"])
    assert int(caught.value.metadata["retry_ms"]) == pytest.approx((70 + 2) * 500, abs=1)


def test_calls_that_were_queued_together_cannot_pass_the_limit(shared, clock):
    served = shared(a={"tokens_per_minute": 100}, slots=1)
    served.runner.pause()
    calls = [served.start("a", [7] * 10, 30) for _ in range(10)]
    served.server.wait_for_load(1, 9)
    served.runner.resume()
    for call in calls:
        with suppress(grpc.RpcError):
            list(call)
    assert Counter(call.code().name for call in calls) == {"OK": 3, "RESOURCE_EXHAUSTED": 7}


def test_a_list_goes_at_the_pace_of_its_tenants_limit(shared, clock):
    served = shared(a={"tokens_per_minute": 100}, slots=1)
    listed = Call(served.server, COMPLETIONS, {"prompt": [[7]] * 3, "max_tokens": 150}, bearer("a"))
    counts = served.server.server.telemetry.totals.tokens.of("a")
    for answers in (1, 2):
        eventually(lambda answers=answers: counts.output >= 150 * answers)
        assert served.client("b").complete("Meanwhile", max_tokens=50).text
        assert counts.output == 150 * answers
        clock[0] += 90
    assert len(listed.json["choices"]) == 3


def test_an_answer_longer_than_the_limit_can_be_resumed(shared, clock):
    client = shared(a={"tokens_per_minute": 100}).client("a")
    whole = client.complete("Go", max_tokens=200)
    clock[0] += 600
    held = {"resume_token": whole.choices[0].start.resume_token, "token_ids": whole.token_ids[:150]}
    assert text_of(client.generate("Go", max_tokens=200, resume=held)) == "a" * 50
    with refused("RESOURCE_EXHAUSTED", "RATE_LIMITED"):
        client.complete("Go")


def test_a_call_that_could_never_fit_the_limit_is_not_told_to_wait(shared):
    served = shared(a={"tokens_per_minute": 100})
    call = Call(served.server, COMPLETIONS, {"prompt": [[7] * 60] * 2}, bearer("a"))
    assert (call.status, call.headers["x-should-retry"]) == (429, "false")
    assert "120 input tokens; the limit is 100 a minute" in call.error["message"]
    assert "retry-after" not in call.headers


def test_a_tenant_neither_uses_nor_sees_another_adapter(shared, tmp_path):
    for name in ("legal", "medical"):
        (tmp_path / name).write_text(name)
    served = shared(
        a={"adapters": ["legal"]},
        settings={"adapters": [f"{name}={tmp_path / name}" for name in ("legal", "medical")]},
        adapters={"legal": 0, "medical": 0},
    )
    a, b = served.client("a"), served.client("b")
    assert a.complete("Hi", adapter="legal", max_tokens=1).text
    assert b.complete("Hi", adapter="medical", max_tokens=1).text
    for ask in (a.complete, lambda *given, **more: a.score(*given, candidates=["x"], **more)):
        with refused("NOT_FOUND", "UNKNOWN_ADAPTER") as caught:
            ask("Hi", adapter="medical")
        assert caught.value.message.endswith("this server has legal")
    assert [[*each.get_model().adapters] for each in (a, b)] == [["legal"], ["legal", "medical"]]

    def http(path, body=None):
        return Call(served.server, path, body, bearer("a"))

    assert [each["id"] for each in http("/v1/models").json["data"]] == ["scripted", "legal"]
    assert http("/v1/models/medical").status == 404
    for field in ("model", "adapter"):
        assert http(COMPLETIONS, {"prompt": "Hi", field: "medical"}).status == 404


def test_the_log_and_the_counters_name_each_tenant_up_to_a_bound(scripted, caplog, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setattr(token_counts, "MAX_TENANT_LABELS", 2)
    address = f"127.0.0.1:{free_port()}"
    _, server = scripted(settings={"tenant_header": "x-team", "metrics_listen": address})
    names = ['x" status=FORGED', "search", "third", "fourth", "search"]
    for count, name in enumerate(names, 1):
        server.client.complete(tokens=[7] * 9, max_tokens=count, metadata={"x-team": name})
    scrape = Scrape(f"http://{address}/metrics")
    samples = scrape.samples("tokenwire_tokens_total", gen_ai_token_type="output")
    outputs = {each.labels["tenant"]: each.value for each in samples if each.value}
    assert outputs == {names[0]: 1, "search": 2 + 5, "(other)": 3 + 4}
    assert scrape("tokenwire_tokens_total", gen_ai_token_type="input", tenant="search") == 18
    assert scrape("tokenwire_cached_tokens_total", tenant="search") == 8
    eventually(lambda: caplog.text.count("request id=") == len(names))
    lines = [each.getMessage() for each in caplog.records if "request id=" in each.getMessage()]
    assert [json.loads(line.partition(" tenant=")[2]) for line in lines] == names
