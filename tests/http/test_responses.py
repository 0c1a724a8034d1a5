"""`/v1/responses`, read by OpenAI's SDK with strict validation."""

import json
from itertools import groupby

import pytest

from tests.support.families import CALL
from tests.support.reference import user
from tests.support.schemas import SMALL, record

ADD = {"name": "add", "description": "Add one.", "parameters": record(a=SMALL)}
TOOL = {"type": "function", **ADD, "strict": False}
TURN = f"<think>\nOne more.\n</think>\n\nSure.\n{CALL}"


@pytest.fixture(params=["whole", "streamed"])
def ask(request, qwen):
    def ask(text, asked="Hi", **options):
        qwen.text = text
        options |= {"model": "scripted", "input": asked}
        if request.param == "whole":
            return qwen.openai.responses.create(**options)
        with qwen.openai.responses.stream(**options) as stream:
            *_, last = stream
        return last.response

    return ask


@pytest.mark.parametrize("strict", [False, True])
def test_a_turn_is_items_that_can_be_sent_back(ask, qwen, rendered, strict):
    tools = [TOOL | {"strict": strict}]
    first = ask(TURN, tools=tools, instructions="Be brief.")
    thought, message, call = first.output
    assert (thought.content[0].text, message.content[0].text) == ("One more.", "Sure.")
    assert (call.name, json.loads(call.arguments)) == ("add", {"a": 1})
    assert (first.status, first.instructions, first.tools[0].name) == (
        ("completed", "Be brief.", "add")
    )
    assert first.usage.input_tokens == len(qwen.job.prompt_ids)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "2"}
    assert ask("Two.", [*user("Hi"), *first.output, result], tools=tools).output_text == "Two."
    turn = {"role": "assistant", "content": "Sure.", "reasoning_content": "One more."}
    turn["tool_calls"] = [{"function": {"name": "add", "arguments": {"a": 1}}}]
    plain = [*user("Hi"), turn, {"role": "tool", "content": "2"}]
    assert qwen.prompt == rendered(plain, tools=[{"type": "function", "function": ADD}])


def test_the_order_of_events(qwen):
    qwen.text = TURN
    events = list(qwen.openai.responses.create(input="Hi", tools=[TOOL], stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    assert [name for name, _ in groupby(e.type.removeprefix("response.") for e in events)] == [
        *("created", "in_progress"),
        *text("reasoning_text"),
        *text("output_text"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    items = events[-1].response.output
    assert all(e.item_id == items[e.output_index].id for e in events if hasattr(e, "item_id"))


def test_an_answer_that_is_cut_short_is_incomplete(ask):
    response = ask("one two three", max_output_tokens=2)
    assert (response.output_text, response.usage.output_tokens) == ("one two", 2)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_what_a_coding_agent_sends(ask, qwen):
    tools = [{"type": "web_search"}, {"type": "custom", "name": "patch"}]
    tools.append({"type": "namespace", "name": "sums", "description": "Sums.", "tools": [TOOL]})
    items = [{"role": "developer", "content": text} for text in ("Rule one.", "Rule two.")]
    items.append({"role": "user", "content": [{"type": "input_text", "text": "Add."}]})
    items.append({"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"})
    options = {"include": ["reasoning.encrypted_content"], "store": False, "prompt_cache_key": "k"}
    options["reasoning"] = {"effort": "high", "summary": "auto"}
    [call] = ask(CALL.replace("add", "sums.add"), items, tools=tools, **options).output
    assert (call.namespace, call.name) == ("sums", "add")
    assert all(text in qwen.prompt for text in ("Rule one.", "Rule two.", "Add."))
    assert "patch" not in qwen.prompt


def test_logprobs_come_with_their_text(ask):
    response = ask("one two", top_logprobs=1, include=["message.output_text.logprobs"])
    entries = response.output[0].content[0].logprobs
    assert [entry.top_logprobs[0].token for entry in entries[:2]] == ["one", " two"]
