"""`/v1/messages`, read by Anthropic's SDK with strict validation."""

import pytest

from tests.support.families import CALL
from tests.support.reference import user
from tests.support.schemas import SMALL, record

TOOL = {"name": "add", "description": "Add one.", "input_schema": record(a=SMALL)}
FUNCTION = {"name": "add", "description": "Add one.", "parameters": record(a=SMALL)}
TURN = f"<think>\nOne more.\n</think>\n\nSure.\n{CALL}"


@pytest.fixture(params=["whole", "streamed"])
def ask(request, qwen):
    def ask(text, messages=None, **options):
        qwen.text = text
        options = {"model": "scripted", "max_tokens": 200, **options}
        if request.param == "whole":
            return qwen.anthropic.messages.create(messages=messages or user("Hi"), **options)
        with qwen.anthropic.messages.stream(messages=messages or user("Hi"), **options) as stream:
            return stream.get_final_message()

    return ask


@pytest.mark.parametrize("strict", [False, True])
def test_a_turn_is_blocks_that_can_be_sent_back(ask, qwen, rendered, strict):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    options = {"tools": [TOOL | {"strict": strict}], "system": system}
    first = ask(TURN, **options)
    thought, text, call = first.content
    assert (thought.thinking, text.text) == ("One more.", "Sure.")
    assert (call.name, call.input, first.stop_reason) == ("add", {"a": 1}, "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "no", "is_error": True}
    messages = [*user("Hi"), {"role": "assistant", "content": first.content}, *user([result])]
    assert ask("Two.", messages, **options).content[0].text == "Two."
    turn = {"role": "assistant", "content": "Sure.", "reasoning_content": "One more."}
    turn["tool_calls"] = [{"function": {"name": "add", "arguments": {"a": 1}}}]
    plain = [{"role": "system", "content": "Be brief."}, *user("Hi"), turn]
    plain.append({"role": "tool", "content": "Error: no"})
    assert qwen.prompt == rendered(plain, tools=[{"type": "function", "function": FUNCTION}])
    counted = qwen.anthropic.messages.count_tokens(model="scripted", messages=messages, **options)
    assert counted.input_tokens == len(qwen.job.prompt_ids)


def test_endings(ask):
    def ended(**options):
        message = ask("one two three", **options)
        counted = message.usage.output_tokens
        return message.content[0].text, message.stop_reason, message.stop_sequence, counted

    assert ended() == ("one two three", "end_turn", None, 4)
    assert ended(max_tokens=2) == ("one two", "max_tokens", None, 2)
    assert ended(stop_sequences=[" two"]) == ("one", "stop_sequence", " two", 2)


def test_a_last_message_of_the_assistant_is_continued(ask, qwen, rendered):
    messages = [*user("Count."), {"role": "assistant", "content": "one"}]
    assert ask(" two", messages).content[0].text == " two"
    assert qwen.prompt == rendered(messages, continue_final_message=True)


def test_thinking_is_turned_off_hidden_or_given_a_budget(ask, qwen, rendered):
    ask("Hello.", thinking={"type": "disabled"})
    assert qwen.prompt == rendered(user("Hi"), enable_thinking=False)
    hidden = ask(TURN, thinking={"type": "adaptive", "display": "omitted"}, tools=[TOOL])
    assert [block.type for block in hidden.content] == ["text", "tool_use"]
    endless = "<think>\n" + "more " * 150
    thought = ask(endless, thinking={"type": "enabled", "budget_tokens": 12}).content[0]
    assert 5 < thought.thinking.count("more") <= 12


def test_tool_choice(ask, qwen):
    for choice in ({"type": "any"}, {"type": "tool", "name": "add"}):
        assert ask(CALL, tools=[TOOL], tool_choice=choice).content[0].input == {"a": 1}
        assert qwen.job.constraint
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(ask(f"{CALL}\n{CALL}", tools=[TOOL], tool_choice=one).content) == 1
    assert ask(CALL, tools=[TOOL], tool_choice={"type": "none"}).stop_reason == "end_turn"
