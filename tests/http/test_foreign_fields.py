"""A field that works on another server, or on another route, has its effect here or is refused."""

import pytest

from tests.support.families import CALL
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

CHATS = (CHAT, RESPONSES, MESSAGES)
SEVEN, ADD = {"const": 7}, record(a=SMALL)
THOUGHT = "<think>\nOne two three four.\n</think>\n\nHello."


def ask(server, path, max_tokens=40, **fields):
    call = Call(server, path, body_for(path, max_tokens=max_tokens) | fields)
    assert call.status == 200, (path, fields, call.text)
    assert "tokenwire-ignored" not in call.headers, (path, fields)
    return call.json


def turns(path, messages):
    return {"input" if path == RESPONSES else "messages": messages}


def assert_refused(server, path, fields, name):
    call = Call(server, path, body_for(path) | fields)
    assert call.status == 400, (path, fields)
    assert call.error["message"].startswith(f"{name}: "), (path, call.error)


def test_each_name_of_the_limit_on_length(serve):
    _, server = serve()
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")
    limits = [{name: 5} for name in (*names, "n_predict", "num_predict")]
    limits += [{"options": {"num_predict": 5}}, {"parameters": {"max_new_tokens": 5}}]
    limits += [{"n_predict": 5, "max_new_tokens": 5, "num_predict": -1}]
    for path in GENERATING:
        for fields in limits:
            assert answer_text(path, ask(server, path, **{"max_tokens": None} | fields)) == "aaaaa"


def test_no_limit_lifts_the_default_of_completions(serve):
    _, server = serve(context_length=32)
    answer = ask(server, COMPLETIONS, None, prompt=[300], n_predict=-1)
    assert answer_text(COMPLETIONS, answer) == "a" * 31


def test_a_models_own_limit_is_not_the_operators(serve):
    def lengths(**settings):
        _, server = serve(settings, context_length=32, stopping_defaults={"max_tokens": 20})
        answers = (ask(server, COMPLETIONS, None, prompt=[300], n_predict=n) for n in (None, -1))
        return [len(answer_text(COMPLETIONS, answer)) for answer in answers]

    assert lengths() == [16, 31]
    assert lengths(default=("max_tokens=25",)) == [25, 25]


def test_fields_that_ask_for_nothing_new_pass(qwen):
    qwen.text, plain = THOUGHT, {"format": {"type": "text"}}
    for fields in (
        {"reasoning_format": "parsed"},
        {"text": plain},
        {"text": {"verbosity": "medium"}},
        {"text": plain | {"verbosity": "medium"}},
        {"truncation": False},
        {"options": {"stop": ["x"]}, "stop": "x"},
        {"thinking": {"type": "enabled", "budget_tokens": -1}},
    ):
        answer = ask(qwen.server, CHAT, **fields)
        assert (answer_text(CHAT, answer), "four" in str(answer)) == ("Hello.", True), fields
    call = Call(qwen.server, "/tokenize", {"prompt": "Hi", "add_generation_prompt": True})
    assert call.json["tokens"] == qwen.model.tokenizer.encode("Hi")


def test_both_lists_of_stops_hold(qwen):
    qwen.text = "One, two; three."
    for path in GENERATING:
        for stop, stop_sequences in ((None, [","]), (",", [";"]), ([";"], [","])):
            answer = ask(qwen.server, path, stop=stop, stop_sequences=stop_sequences)
            assert answer_text(path, answer) == "One"


def test_other_names_of_sampling_reach_the_engine(serve):
    model, server = serve(sampling_defaults={"temperature": 0.5}, adapters={"tuned": 0})
    for path in GENERATING:
        options = {"top_k": 3, "seed": 4, "repeat_last_n": -1}
        ask(server, path, repeat_penalty=1.5, options=options, suppress_eos=True)
        job = model.backend.last_job
        assert (job.sampling.repetition_penalty, job.sampling.top_k) == (1.5, 3)
        assert (job.sampling.seed, job.sampling.temperature, job.banned_ids) == (4, 0.5, {2})
        ask(server, path, parameters={"do_sample": False, "adapter_id": "tuned"})
        job = model.backend.last_job
        assert (job.sampling.temperature, job.adapter) == (0, "tuned")


def test_other_names_of_a_completions_options(serve):
    _, server = serve()
    fields = {"inputs": "Say", "return_full_text": True, "n_cmpl": 2, "raw": True}
    answer = ask(server, COMPLETIONS, 2, prompt=None, **fields)
    assert [choice["text"] for choice in answer["choices"]] == ["Sayaa"] * 2
    [choice] = ask(server, COMPLETIONS, 1, n_probs=3)["choices"]
    assert [len(best) for best in choice["logprobs"]["top_logprobs"]] == [3]


def test_each_way_to_ask_for_truncation(serve):
    model, server = serve(context_length=32)
    for fields in ({"truncate": True, "truncation_direction": "Left"}, {"truncation": "auto"}):
        ask(server, COMPLETIONS, 3, prompt=list(range(300, 400)), **fields)
        assert model.backend.last_job.prompt_ids == tuple(range(371, 400))


@pytest.mark.parametrize("path", GENERATING)
def test_each_form_of_a_constraint(qwen, path):
    qwen.text, eight = "7", {"const": 8}
    for fields in (
        {"json_schema": eight},
        {"format": eight},
        {"grammar": 'root ::= "8"'},
        {"guided_grammar": 'root ::= "8"'},
        {"structured_outputs": {"grammar": 'root ::= "8"'}},
        {"grammar": {"type": "json", "value": eight}},
        {"parameters": {"grammar": {"type": "regex", "value": "8"}}},
        {"response_format": {"json_schema": {"schema": eight}}},
        {"response_format": {"schema": eight}},
        {"response_format": {"type": "json_object", "schema": eight}},
        {"response_format": {"type": "json_object", "value": eight}},
        {"response_format": {"type": "json_schema", "value": {"schema": eight}}},
        {"response_format": {"schema": eight}, "guided_json": eight},
    ):
        assert answer_text(path, ask(qwen.server, path, **fields)).strip() == "8", fields
    for fields in (
        {"format": "json"},
        {"json_schema": {}},
        {"response_format": {"type": "json_object", "schema": {}}},
        {"response_format": {"type": "json_object", "schema": {"title": "Answer"}}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": {}}}},
    ):
        assert answer_text(path, ask(qwen.server, path, **fields)).strip().startswith("{")


@pytest.mark.parametrize("path", CHATS)
def test_each_name_of_the_system_message(qwen, rendered, path):
    for name in ("system", "instructions"):
        ask(qwen.server, path, **{name: "Be brief."})
        assert qwen.prompt == rendered([{"role": "system", "content": "Be brief."}, *user("Hi")])


@pytest.mark.parametrize("path", CHATS)
def test_each_setting_of_thinking(qwen, rendered, path):
    for fields in (
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "none"},
        {"think": False},
        {"thinking": False},
        {"thinking": {"type": "disabled"}},
    ):
        ask(qwen.server, path, **fields)
        assert qwen.prompt == rendered(user("Hi"), enable_thinking=False), fields
    qwen.text = THOUGHT
    assert "four" in str(ask(qwen.server, path, reasoning_budget_tokens=-1, think=True))
    for fields in (
        {"reasoning": {"max_tokens": 3}},
        {"thinking": {"type": "enabled", "budget_tokens": 3}},
        {"reasoning_budget_tokens": 3},
        {"thinking_budget_tokens": 3},
    ):
        answer = str(ask(qwen.server, path, **fields))
        assert ("One" in answer, "four" in answer) == (True, False), fields
    for fields in ({"reasoning": {"exclude": True}}, {"include_reasoning": False}):
        answer = ask(qwen.server, path, **fields)
        assert (answer_text(path, answer), "One" in str(answer)) == ("Hello.", False)


def test_ollamas_name_for_a_messages_reasoning(qwen):
    call = {"id": "1", "function": {"name": "add", "arguments": {"a": 1}}}
    said = {"role": "assistant", "thinking": "I should add.", "tool_calls": [call]}
    result = {"role": "tool", "tool_name": "add", "content": "1"}
    ask(qwen.server, CHAT, messages=[*user("Hi"), said, result])
    assert "<think>\nI should add.\n</think>" in qwen.prompt


@pytest.mark.parametrize("path", CHATS)
def test_each_shape_of_a_function(qwen, rendered, path):
    named = {"name": "add", "description": "Add to the sum."}
    shown = {"type": "function", "function": named | {"parameters": ADD}}
    for tool in (
        shown,
        {"type": "function", "function": named | {"input_schema": ADD}},
        {"type": "function", "function": named, "parameters": ADD},
        named | {"input_schema": ADD},
        named | {"parameters": ADD},
    ):
        ask(qwen.server, path, tools=[tool])
        assert qwen.prompt == rendered(user("Hi"), tools=[shown]), tool
    qwen.text = f"{CALL}\n{CALL}"
    for parallel, calls in ((True, 2), (False, 1)):
        answer = ask(qwen.server, path, 99, tools=[shown], parallel_tool_calls=parallel)
        assert str({**answer, "tools": None}).count("'name': 'add'") == calls
    for kind in ("Function", "func"):
        assert_refused(qwen.server, path, {"tools": [shown | {"type": kind}]}, "tools[0].type")


def test_other_names_for_tokens(serve):
    model, server = serve()
    ids = model.tokenizer.encode("Hi there")
    assert Call(server, "/tokenize", {"content": "Hi there"}).json["tokens"] == ids
    assert Call(server, "/detokenize", {"ids": ids}).json["prompt"] == "Hi there"
    call = Call(server, "/tokenize", {"prompt": "Hi", "parse_special": False})
    assert (call.status, call.error["param"]) == (400, "parse_special")


# Each has a value that asks for something, and then one that does not.
LACKING = {
    "mirostat": (2, 0),
    "typical_p": (0, 1.0),
    "dry_multiplier": (0.8, 0.0),
    "xtc_probability": (0.5, 0),
    "top_n_sigma": (1.5, -1),
    "dynatemp_range": (0.5, 0),
    "adaptive_target": (0, -1),
    "samplers": (["top_k"], []),
    "lora": ([{"id": 0, "scale": 1}], []),
    "grammar_lazy": (True, False),
    "reasoning_format": ("none", "auto"),
    "t_max_predict_ms": (50, -1),
    "watermark": (True, False),
    "template": ("{{ .Prompt }}", ""),
    "context": ([1, 2], []),
    "truncate": (5, False),
    "mm_processor_kwargs": ({"max_pixels": 9}, {}),
    "vllm_xargs": ({"a": 1}, {}),
    "suffix": ("end", ""),
    "previous_response_id": ("resp_1", ""),
    "grammar": ("root ::= absent", ""),
    "format": ("yaml", ""),
}


@pytest.mark.parametrize("path", GENERATING)
def test_what_we_lack_is_refused_unless_it_is_neutral(serve, path):
    _, server = serve()
    for name, (active, _) in LACKING.items():
        assert_refused(server, path, {name: active}, name)
    neutral = {name: value for name, (_, value) in LACKING.items()}
    assert answer_text(path, ask(server, path, 3, **neutral, repeat_last_n=64)) == "aaa"


def test_a_refusal_names_the_field_as_it_was_sent(serve):
    model, server = serve()
    said = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]}
    for path, fields, name in (
        (CHAT, {"options": {"mirostat": 1}}, "options.mirostat"),
        (CHAT, {"options": {"repeat_penalty": 0}}, "options.repeat_penalty"),
        (CHAT, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        (CHAT, {"max_new_tokens": 4}, "max_new_tokens"),
        (CHAT, {"response_format": {"name": "answer"}}, "response_format.type"),
        (CHAT, {"response_format": {"type": "text", "schema": SEVEN}}, "response_format.schema"),
        (CHAT, {"json_schema": SEVEN, "grammar": 'root ::= "8"'}, "grammar"),
        (CHAT, {"truncate": True, "truncation_direction": "Right"}, "truncation_direction"),
        (CHAT, {"images": ["AAAA"]}, "images[0]"),
        (CHAT, {"text": {"format": {"type": "json_object"}}}, "text"),
        (CHAT, {"prompt": "Hi"}, "prompt"),
        (CHAT, {"raw": True}, "raw"),
        (COMPLETIONS, {"system": "Be brief."}, "system"),
        (COMPLETIONS, {"images": ["AAAA"]}, "images"),
        (COMPLETIONS, {"tools": [{"name": "f"}]}, "tools"),
        (COMPLETIONS, {"thinking_budget_tokens": 9}, "thinking_budget_tokens"),
        (RESPONSES, {"n": 2}, "n"),
        (RESPONSES, {"messages": user("Hi")}, "messages"),
        (RESPONSES, turns(RESPONSES, [*user("Hi"), said]), "input[1].tool_calls"),
        (MESSAGES, {"logprobs": True}, "logprobs"),
        (MESSAGES, turns(MESSAGES, [*user("Hi"), said]), "messages[1].tool_calls"),
    ):
        assert_refused(server, path, fields, name)
    assert not model.runner.batches


def test_what_agents_send_beside_their_question_changes_nothing(qwen, rendered):
    search = {"type": "tool_search", "execution": "client", "parameters": ADD}
    for path, fields in (
        (CHAT, {"usage": {"include": True}, "promptCacheKey": "k", "options": {"num_gpu": 1}}),
        (CHAT, {"keep_alive": "5m", "cache_prompt": True, "mirostat_tau": 5, "n_probs": 0}),
        (RESPONSES, {"reasoning": {"summary": "auto"}, "client_metadata": {}, "tools": [search]}),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    ):
        call = Call(qwen.server, path, body_for(path, max_tokens=9, **fields))
        assert answer_text(path, call.json) == "Hello."
        assert qwen.prompt == rendered(user("Hi"))
        assert call.headers["tokenwire-ignored"]
