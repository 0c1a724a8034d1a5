"""A grammar that is slow, huge or broken costs its own request, and no other."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import jsonschema
import psutil
import pytest

from benchmarks.soak import costly
from tests.support.reference import user
from tests.support.schemas import PLAIN_TEMPLATE, record
from tests.support.servers import eventually, refused, text_of
from tokenwire import FinishReason
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends.runtime.cores import SlowWork
from tokenwire_server.constraints import compiled, worker

# Only the limits on time and memory, or llguidance's own, stop these two.
NESTED_REPEAT = "(-{1000}){9000}"
HIDDEN_PRODUCT = {
    "json_schema": {
        "allOf": [{"allOf": [union]} for union in costly.PRODUCT["json_schema"]["allOf"]]
    }
}


def workers():
    """Give the grammar workers, which are the only grandchildren with this name."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if (
                "fork_server" in " ".join(process.cmdline())
                and process.parent() != psutil.Process()
            ):
                found.add(process)
    return found


def unique(regex):
    """Give a regex for the same texts that no worker has compiled."""
    return f"(?P<n{secrets.token_hex(8)}>{regex})"


@pytest.fixture
def new_worker():
    before = workers()
    return lambda: eventually(lambda: workers() - before).pop()


def test_a_sequence_whose_mask_is_late_sits_out_and_loses_nothing(
    scripted, monkeypatch, new_worker
):
    monkeypatch.setattr(SlowWork, "rest_seconds", lambda _: 0)  # A rest would end the pause.
    model, server = scripted()
    model.runner.pause()
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(server.client.complete, "Go", regex=unique("[ab]{30}"), timeout=60)
        server.wait_for_load(running=1)
        process = new_worker()
        process.suspend()
        try:
            model.runner.resume()
            assert server.client.complete("Hi", max_tokens=100).text == "a" * 100
            assert server.client.complete("Hi", regex="a{20}b?").text == "a" * 20
            assert not late.done()
        finally:
            process.resume()
        assert late.result().text == "a" * 30


def test_an_answer_outlives_its_worker(scripted, new_worker):
    model, server = scripted()
    model.runner.pause()
    request = pb.GenerateRequest(prompt="Go", constraint={"regex": unique("[ab]{6}c")})
    call = server.stub.Generate(request)
    for _ in range(3):
        model.runner.allow_step()
    process = new_worker()
    process.parent().kill()
    process.kill()
    model.runner.resume()
    assert text_of(call) == "aaaaaac"


@pytest.mark.parametrize("n", [1, 3])
def test_masks_past_their_budget_fail_their_own_request(scripted, monkeypatch, n):
    monkeypatch.setattr(compiled, "TOKEN_SECONDS", 0.001)
    monkeypatch.setattr(compiled, "CALL_SECONDS", 0.15)
    _, server = scripted(slots=16)
    with ThreadPoolExecutor(1) as pool:
        ambiguous = pool.submit(server.client.complete, "Go", n=n, **costly.AMBIGUOUS)
        assert server.client.complete("Hi", max_tokens=200).text == "a" * 200
        with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED", "constraint.lark_grammar") as caught:
            ambiguous.result()
    assert "limit of 0.4 s of CPU time" in caught.value.message
    assert server.client.complete("Go", max_tokens=2, **costly.AMBIGUOUS).text == "aa"


def test_costly_compilations_are_refused_with_their_limit(scripted):
    _, server = scripted()
    with ThreadPoolExecutor(8) as pool:
        hopeless = [costly.LONG_REPEAT, costly.PRODUCT, costly.SLOW, HIDDEN_PRODUCT] * 2
        calls = [pool.submit(server.client.complete, "Go", **options) for options in hopeless]
        for call, [kind] in zip(calls, hopeless, strict=True):
            error = call.exception()
            assert (error.code.name, error.field) == ("INVALID_ARGUMENT", f"constraint.{kind}")
            assert "panic" not in error.message
            assert "limit of" in error.message or "10000 fixed bytes" in error.message


def test_costly_compilations_block_no_other_call_and_stop_when_their_callers_leave(
    scripted, monkeypatch
):
    monkeypatch.setattr(compiled, "CALL_SECONDS", 1000)
    _, server = scripted()
    monkeypatch.setattr(SlowWork, "rest_seconds", lambda _: 0)
    with monkeypatch.context() as patch:
        patch.setattr(psutil.Process, "resume", lambda _: None)  # No costly call ever ends.
        before = workers()
        constraints = [{"regex": unique(NESTED_REPEAT)} for _ in range(6)]
        calls = [
            server.stub.Generate(pb.GenerateRequest(constraint=c, prompt="Go")) for c in constraints
        ]
        eventually(lambda: len(workers() - before) == 6)
        stuck = workers() - before
        assert server.client.complete("Hi", max_tokens=2).text == "aa"
        assert all(call.cancel() for call in calls)
        eventually(lambda: not any(process.is_running() for process in stuck))


def test_checking_a_schema_takes_no_exponential_time(scripted):
    schema = {"type": "null"}
    for _ in range(50):
        schema = {"type": ["object"] * 2, "required": ["a", "b"], "additionalProperties": schema}
    with refused("INVALID_ARGUMENT", "INVALID_FIELD") as caught:
        definitions = {"deep": schema, "endless": record(a={"$ref": "#/$defs/endless"})}
        both = record(**{name: {"$ref": f"#/$defs/{name}"} for name in definitions})
        scripted()[1].client.complete("Go", json_schema=both | {"$defs": definitions})
    assert "/endless/a must hold another" in caught.value.message


def test_the_one_bad_tool_among_many_is_named(scripted):
    client = scripted(chat_template=PLAIN_TEMPLATE, settings={"tool_format": "hermes"})[1].client
    tools = [{"name": f"f{n}", "parameters": record(x={"const": n})} for n in range(256)]
    tools[200]["parameters"] = record(x={"type": "strng"})
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "chat.tools[200].parameters_json"):
        client.complete(messages=user("Hi"), tools=tools, tool_choice="required")


def test_memory_is_bounded(scripted, monkeypatch):
    monkeypatch.setattr(compiled, "CALL_SECONDS", 1000)
    monkeypatch.setattr(worker, "MEMORY_BYTES", 16 * 2**20)
    with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED") as caught:
        scripted()[1].client.complete("Go", regex=unique(NESTED_REPEAT))
    assert "limit of 16 MiB of memory" in caught.value.message


def flat_definitions():
    definitions = {f"d{n}": record(x={"$ref": f"#/$defs/e{n}"}) for n in range(342)}
    definitions |= {f"e{n}": {"const": n} for n in range(342)}
    return {"anyOf": [{"$ref": f"#/$defs/d{n}"} for n in range(342)], "$defs": definitions}


def of_exactly(size):
    empty = json.dumps({"type": "null", "description": ""})
    return json.dumps({"type": "null", "description": "x" * (size - len(empty))})


@pytest.mark.parametrize(
    "schema",
    [
        costly.ANCHORS["json_schema"],
        costly.OPTIONAL_KEYS["json_schema"],
        costly.LARGE_ENUM["json_schema"],
        flat_definitions(),
        of_exactly(2**18),
    ],
    ids=["anchors", "optional keys", "enum", "flat definitions", "256 KiB"],
)
def test_a_large_schema_runs(scripted, monkeypatch, schema):
    monkeypatch.setattr(compiled, "CALL_SECONDS", 10)  # A busy machine must not fail the test.
    answer = scripted()[1].client.complete("Go", json_schema=schema, seed=1, temperature=1)
    assert answer.finish_reason == FinishReason.FINISH_REASON_EOS
    jsonschema.validate(answer.parsed, json.loads(schema) if isinstance(schema, str) else schema)


@pytest.mark.parametrize(
    ("options", "reason", "cause"),
    [
        (costly.NESTED_REPEATS, "LIMIT_EXCEEDED", "limit of"),
        (costly.DEAD_END, "INVALID_FIELD", "dead end"),
    ],
    ids=["nested repeats", "dead end"],
)
def test_a_failure_in_the_answer_is_the_callers(scripted, caplog, options, reason, cause):
    model, server = scripted()
    [kind] = options
    with refused("INVALID_ARGUMENT", reason, f"constraint.{kind}") as caught:
        server.client.complete(
            "Go", seed=1, temperature=1, logit_bias={model.filler: -50}, **options
        )
    assert cause in caught.value.message
    assert "Traceback" not in caplog.text
