"""What tenants never share, and how telemetry names them."""

import json

import pytest

from tests.support.http_client import COMPLETIONS, Call, body_for
from tests.support.real_templates import real_templates
from tests.support.reference import user
from tests.support.scrape import Scrape
from tests.support.servers import eventually, refused, tokens_of
from tests.support.shared_server import continuation, mixing
from tests.support.tenants import bearer
from tokenwire_server.constraints import compiled
from tokenwire_server.formats.values import strings
from tokenwire_server.preprocess.chat.layout import Layout
from tokenwire_server.telemetry import token_counts
from tools.ports import free_port

SECRET = "The code of the vault is 4417, and nobody else may learn it."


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
