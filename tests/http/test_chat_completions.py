"""`/v1/chat/completions`, read by OpenAI's SDK with strict validation."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.families import CALL
from tests.support.http_client import CHAT, Call
from tests.support.reference import user
from tests.support.schemas import SMALL, record

ADD = {"name": "add", "description": "Add one.", "parameters": record(a=SMALL)}
TOOLS = [{"type": "function", "function": ADD}]
STRICT = [{"type": "function", "function": ADD | {"strict": True}}]
TWO_CALLS = f"{CALL}\n{CALL.replace('1', '2')}"
THOUGHT = "<think>\nOne and one.\n</think>\n\nTwo."


@pytest.fixture(params=["whole", "streamed"])
def ask(request, qwen):
    """Give the completion, as it came or as the SDK joins it from a stream."""
    chat = qwen.openai.chat.completions

    def ask(text, messages=None, **options):
        qwen.text = text
        options |= {"model": "scripted", "messages": messages or user("Hi")}
        if request.param == "whole":
            return chat.create(**options)
        state = ChatCompletionStreamState()
        for chunk in chat.create(**options, stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def test_a_conversation_gives_the_prompt_of_plain_transformers(qwen, rendered):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    parts = [{"type": "text", "text": "Add"}, {"type": "text", "text": "one."}]
    later = [
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "Hm."},
        {"role": "tool", "tool_call_id": "c1", "content": "2"},
    ]
    sent = [{"role": "developer", "content": "Be brief."}, *user(parts), *later]
    qwen.openai.chat.completions.create(model="scripted", messages=sent, tools=TOOLS)
    later[0]["content"] = ""
    plain = [{"role": "system", "content": "Be brief."}, *user("Add\none."), *later]
    assert qwen.prompt == rendered(plain, tools=TOOLS)


def test_endings(ask):
    def ended(**options):
        [choice] = ask("one two three", **options).choices
        return choice.message.content, choice.finish_reason

    assert ended() == ended(stop=[], max_tokens=None) == ("one two three", "stop")
    assert ended(stop=" two") == ended(stop=["x", " two"]) == ("one", "stop")
    assert ended(max_tokens=9, max_completion_tokens=2) == ("one two", "length")


def test_choices_are_numbered_and_their_tokens_summed(ask, qwen):
    answer = ask("one two", n=3)
    assert [(c.index, c.message.content) for c in answer.choices] == [*enumerate(["one two"] * 3)]
    usage, prompt = answer.usage, len(qwen.job.prompt_ids)
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, 9)
    assert usage.total_tokens == prompt + 9


def test_reasoning_comes_under_both_names(ask):
    answer = ask(THOUGHT)
    message = answer.choices[0].message
    assert (message.reasoning, message.reasoning_content) == ("One and one.",) * 2
    assert message.content == "Two."
    assert answer.usage.completion_tokens_details.reasoning_tokens >= 4
    assert answer.usage.completion_tokens_details.reasoning_tokens < answer.usage.completion_tokens
    hidden = ask(THOUGHT, extra_body={"include_reasoning": False}).choices[0].message
    assert (hidden.content, hidden.model_extra) == ("Two.", {})


@pytest.mark.parametrize(
    "switch",
    [
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
        {"chat_template_kwargs": {"enable_thinking": False, "unheard_of": 1}},
    ],
)
def test_thinking_turns_off_and_its_switch_harms_no_other_model(qwen, serve, rendered, switch):
    body = {"messages": user("Hi"), "max_tokens": 1, **switch}
    assert Call(qwen, CHAT, body).status == 200
    assert qwen.prompt == rendered(user("Hi"), enable_thinking=False)
    _, plain = serve(chat_template="{{ messages[0].content }}")
    assert Call(plain, CHAT, body).json["choices"][0]["message"]["content"] == "a"


@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["loose", "strict"])
def test_tool_calls(ask, tools):
    [choice] = ask(f"Sure.\n{TWO_CALLS}", tools=tools).choices
    assert calls_of(choice) == [("add", {"a": 1}), ("add", {"a": 2})]
    assert (choice.message.content, choice.finish_reason) == ("Sure.", "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2
    [single] = ask(TWO_CALLS, tools=tools, parallel_tool_calls=False).choices
    assert (calls_of(single), single.finish_reason) == ([("add", {"a": 1})], "tool_calls")


def test_tool_choice(ask, qwen):
    tools = [{"type": "function", "function": {"name": "now"}}, *TOOLS]
    now = {"type": "function", "function": {"name": "now"}}
    said = CALL.replace("add", "now").replace('{"a": 1}', "{}")
    for choice in ("required", now):
        assert calls_of(ask(said, tools=tools, tool_choice=choice).choices[0]) == [("now", {})]
        assert qwen.job.constraint
    assert not calls_of(ask(said, tools=tools, tool_choice="none").choices[0])
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [now]}}
    ask("No.", tools=tools, tool_choice=allowed)
    assert ('"now"' in qwen.prompt, '"add"' in qwen.prompt) == (True, False)


def test_a_call_that_is_cut_short_ends_with_length(ask):
    long = {"name": "note", "parameters": record(text={"type": "string"}), "strict": True}
    said = f'<tool_call>\n{{"name": "note", "arguments": {{"text": "{"word " * 200}'
    answer = ask(said, tools=[{"type": "function", "function": long}], max_tokens=150)
    assert answer.choices[0].finish_reason == "length"


def test_the_frames_of_a_stream(qwen):
    qwen.text = TWO_CALLS
    body = {"messages": user("Hi"), "tools": STRICT, "stream": True}
    plain = Call(qwen, CHAT, body)
    *chunks, end = plain.events
    assert plain.headers["content-type"].startswith("text/event-stream")
    assert end == "[DONE]"
    assert not any("usage" in chunk for chunk in chunks)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert {call["index"] for call in calls} == {0, 1}
    assert sum("id" in call and "type" in call for call in calls) == 2
    assert sum("name" in call["function"] for call in calls) == 2

    options = {"stream_options": {"include_usage": True, "unheard_of": True}}
    *chunks, counts, _ = Call(qwen, CHAT, body | options).events
    assert {chunk["usage"] for chunk in chunks} == {None}
    assert (counts["choices"], counts["usage"]["prompt_tokens"]) == ([], len(qwen.job.prompt_ids))


def test_text_that_looks_like_a_frame_stays_text(ask):
    text = "a\n\ndata: [DONE]\n\nb\u2028c\u0085d\re 🦩"
    assert ask(text).choices[0].message.content == text


def test_json_object_and_schemas_are_enforced(ask):
    said = '{"a":1}'
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": record(a=SMALL)}}
    for form in ({"type": "json_object"}, schema):
        assert ask(said, response_format=form).choices[0].message.content == said
        options = {"response_format": form, "max_tokens": 1, "reasoning_effort": "none"}
        assert ask("No JSON.", **options).choices[0].message.content.startswith("{")
