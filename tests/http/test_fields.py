"""What becomes of each field of a request: it is honoured, ignored and counted, or refused."""

import json
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.http_client import (
    CHAT,
    COMPLETIONS,
    GENERATING,
    MESSAGES,
    RESPONSES,
    Call,
    answer_text,
    body_for,
)
from tests.support.reference import user
from tests.support.schemas import SMALL, record
from tools.workspace import ROOT

SAMPLING = {
    "temperature": 0.5,
    "top_k": 7,
    "top_p": 0.75,
    "min_p": 0.125,
    "repetition_penalty": 1.25,
    "frequency_penalty": 0.25,
    "presence_penalty": -0.5,
    "seed": 11,
}
IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/cat.png"}}
TOOL = {"type": "function", "function": {"name": "f"}}


def ignored(server, kind):
    registry = server.server.telemetry.metrics.registry
    labels = {"method": CHAT, "kind": kind}
    return registry.get_sample_value("tokenwire_ignored_fields_total", labels)


def test_our_options_have_vllms_names_in_each_api(serve):
    model, server = serve()
    options = {"logit_bias": {"300": -2}, "min_tokens": 2, "cache_salt": "s", "stop_token_ids": [9]}
    for path in GENERATING:
        assert Call(server, path, body_for(path, **SAMPLING, **options)).status == 200
        job = model.backend.last_job
        assert {name: getattr(job.sampling, name) for name in SAMPLING} == SAMPLING
        assert (job.sampling.logit_bias, job.min_tokens, job.cache_salt) == ({300: -2}, 2, "s")
        assert job.ending_ids == {2, 9}
        edges = {"ignore_eos": True, "top_k": -1, "top_p": 0, "seed": -1}
        assert Call(server, path, body_for(path, **edges)).status == 200
        assert model.backend.last_job.banned_ids == {2}


def test_each_name_of_a_constraint(serve):
    _, server = serve()
    for fields in (
        {"regex": "yes"},
        {"guided_regex": "yes"},
        {"guided_choice": ["yes"]},
        {"structured_outputs": {"choice": ["yes"]}},
        {"structured_outputs": {"grammar": 'start: "yes"'}},
    ):
        answer = Call(server, COMPLETIONS, body_for(COMPLETIONS, max_tokens=9, **fields)).json
        assert answer_text(COMPLETIONS, answer) == "yes"
    for schema in ({"const": 7}, '{"const": 7}'):
        body = body_for(COMPLETIONS, structured_outputs={"json": schema})
        assert answer_text(COMPLETIONS, Call(server, COMPLETIONS, body).json) == "7"


def test_the_lower_priority_goes_first_as_in_vllm(serve):
    model, server = serve(slots=1)
    model.runner.pause()
    calls = []
    for token, priority in enumerate((0, 1, 0, -1), 300):
        calls.append(Call(server, COMPLETIONS, body_for(COMPLETIONS, [token], priority=priority)))
        server.wait_for_load(running=1, waiting=len(calls) - 1)
    model.runner.resume()
    assert all(call.json["choices"] for call in calls)
    firsts = [batch[0].token_ids[0] for batch in model.runner.batches if not batch[0].start]
    assert firsts == [300, 303, 302, 301]


def test_a_prompt_is_cut_only_on_request(serve):
    model, server = serve(context_length=32)
    body = body_for(COMPLETIONS, list(range(300, 400)), truncate_prompt_tokens=-1)
    assert Call(server, COMPLETIONS, body).status == 200
    assert model.backend.last_job.prompt_ids == tuple(range(371, 400))


def test_nulls_and_unknown_fields_are_accepted_counted_and_named(serve):
    _, server = serve()
    nulls = dict.fromkeys(("stop", "tools", "temperature", "response_format", "n", "model"))
    body = body_for(CHAT, **nulls, user="someone", **{"new\r\nfield": {"a": None}})
    body["messages"][0] |= {"name": None, "mood": "glad"}
    call = Call(server, CHAT, body)
    assert answer_text(CHAT, call.json) == "aaa"
    assert call.headers["tokenwire-ignored"] == "user, new%0D%0Afield, messages[0].mood"
    assert (ignored(server, "null"), ignored(server, "unused")) == (7, 3)


def test_neutral_values_of_unsupported_fields_pass(serve):
    _, server = serve()
    neutral = {"best_of": 1, "suffix": "", "use_beam_search": False, "length_penalty": 1.0}
    assert Call(server, COMPLETIONS, body_for(COMPLETIONS, **neutral, logit_bias={})).status == 200


REFUSALS = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": "Hi"}, "messages"),
    (CHAT, {"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"messages": user([IMAGE])}, "messages[0].content[0].image_url.url"),
    (CHAT, {"temperature": "warm"}, "temperature"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
    (CHAT, {"max_tokens": 2**40}, "max_tokens"),
    (CHAT, {"n": 1000}, "n"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logit_bias": {"word": 1}}, "logit_bias"),
    (CHAT, {"audio": {"voice": "x"}}, "audio"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions"),
    (CHAT, {"web_search_options": {}}, "web_search_options"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
    (CHAT, {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
    (CHAT, {"regex": "("}, "regex"),
    (CHAT, {"regex": "a", "response_format": {"type": "json_object"}}, "response_format"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": [10**6]}, "prompt"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"best_of": 3}, "best_of"),
    (COMPLETIONS, {"use_beam_search": True}, "use_beam_search"),
    (COMPLETIONS, {"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0].type"),
    (RESPONSES, {"max_output_tokens": -1}, "max_output_tokens"),
    (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    (MESSAGES, {"mcp_servers": [{"url": "http://127.0.0.1:1"}]}, "mcp_servers"),
    (MESSAGES, {"messages": user([{"type": "document"}])}, "messages[0].content[0].type"),
    (MESSAGES, {"stop_sequences": [1]}, "stop_sequences"),
]


def test_a_field_that_cannot_be_honoured_is_a_400_that_names_it(serve):
    model, server = serve()
    for path, fields, name in REFUSALS:
        call = Call(server, path, body_for(path) | fields)
        assert (call.status, call.error["type"]) == (400, "invalid_request_error"), fields
        assert call.error["message"].startswith(f"{name}: "), call.error
        assert path == MESSAGES or call.error["param"] == name
    assert not model.runner.batches


def test_a_body_as_shells_and_editors_write_it(serve):
    model, server = serve()
    text = json.dumps(body_for(COMPLETIONS, "Grüße"), ensure_ascii=False, indent=1)
    form = {"content-type": "application/x-www-form-urlencoded"}  # `curl -d` sends this.
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        payload = text.replace("\n", "\r\n").encode(encoding)
        assert Call(server, COMPLETIONS, payload, form).status == 200
        assert list(model.backend.last_job.prompt_ids) == model.tokenizer.encode("Grüße")
    lone = rb'{"prompt": "\ud800"}'
    for payload in (b"", b"[]", b"{'prompt': 'a'}", text.encode("cp1252"), lone, b"[" * 10**5):
        call = Call(server, COMPLETIONS, payload)
        assert (call.status, call.headers["tokenwire-error"]) in {
            (400, "MALFORMED_REQUEST"),
            (400, "LIMIT_EXCEEDED"),
        }


def test_no_value_in_any_field_is_the_servers_fault(serve, caplog):
    _, server = serve(context_length=512)
    page = (ROOT / "docs/http.md").read_text()
    names = st.sampled_from(sorted(set(re.findall(r"`([a-z_]+)`", page))))
    words = names | st.sampled_from(["", "user", "assistant", "function", "tool_use", "é"])
    scalars = (
        st.none() | st.booleans() | st.integers(-2, 2) | st.just(10**20) | st.just(0.5) | words
    )
    values = st.recursive(
        scalars | st.just(record(a=SMALL)),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=3),
        max_leaves=6,
    )

    @settings(max_examples=300)
    @given(st.sampled_from(GENERATING), st.dictionaries(names, values, min_size=1, max_size=2))
    def check(path, fields):
        call = Call(server, path, body_for(path, max_tokens=1) | fields)
        assert call.status in (200, 400, 404, 422), call.text
        assert call.text

    check()
    assert "Traceback" not in caplog.text
