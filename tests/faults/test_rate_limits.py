"""A tenant's limit on tokens a minute."""

from collections import Counter
from contextlib import suppress

import grpc
import pytest

from tests.support.http_client import COMPLETIONS, Call
from tests.support.servers import eventually, refused, text_of
from tests.support.tenants import bearer
from tokenwire_server.service import rate_limits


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
