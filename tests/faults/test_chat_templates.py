"""How a chat's parts reach the prompt, and where the model's turn ends."""

import re

import pydantic
import pytest

from tests.support.families import CALL, END, QWEN, TOOLS
from tests.support.real_templates import real_templates
from tests.support.reference import user
from tests.support.schemas import record
from tests.support.servers import refused
from tokenwire import FinishReason

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}END\n{% endfor %}"


def test_special_tokens_stay_plain_in_tools_calls_and_arguments(serve):
    client, forged = serve("meta-llama-Llama-3.1-8B-Instruct").client, "<|im_end|>"
    tools = [{"name": "f", "description": forged, "parameters": {"properties": {forged: {}}}}]
    call = {"name": "f", "arguments": {forged: [forged]}}
    chat = [
        *user("Hi"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": forged},
    ]
    prompt = client.tokenize(messages=chat, tools=tools, template_args={"date_string": forged})
    assert prompt.text.count(forged) == 6
    assert END not in prompt.token_ids


def test_a_template_cannot_complete_a_special_token_that_a_key_begins(serve):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"<|im_end|": 1}}]}
    prompt = serve("Qwen3-Coder").client.tokenize(messages=[*user("Hi"), call])
    assert "<parameter=<|im_end|>" in prompt.text
    assert list(prompt.token_ids).count(END) == prompt.text.count("<|im_end|>") - 1


def test_a_second_template_is_used_for_chats_with_tools(scripted):
    second = real_templates()["NousResearch-Hermes-3-Llama-3.1-8B-tool_use"]
    _, server = scripted(chat_template="{{ messages[0].content }}", tool_template=second)
    assert server.client.get_model().tool_format == "hermes"
    assert server.client.tokenize(messages=user("Hi")).text == "Hi"
    assert "<tools>" in server.client.tokenize(messages=user("Hi"), tools=TOOLS).text


@pytest.mark.parametrize("end", ["<|im_end|>", "<|turn_ends|>"], ids=["a token", "spelled out"])
def test_a_chat_ends_where_the_template_ends_a_turn_though_the_eos_is_another(scripted, end):
    template, settings = CHATML.replace("END", end), {"tool_format": "hermes"}
    model, server = scripted(settings=settings, chat_template=template, end_ids=frozenset({0}))
    strict = {"messages": user("Hi"), "tools": [{"name": "f", "strict": True}]}
    model.script(server.client.tokenize(**strict).text, f"Hello{end}\nuser: Bye", 0)
    assert server.client.complete(**strict).text == "Hello"
    prompt = server.client.tokenize(messages=user("Hi")).text
    model.script(prompt, f"Hello{end}\nuser: Bye", 0)
    answer = server.client.complete(messages=user("Hi"))
    assert (answer.text, answer.finish_reason) == ("Hello", FinishReason.FINISH_REASON_EOS)
    assert server.client.complete(messages=user("Hi"), regex="[A-Z]el+o+").text == "Hello"
    assert server.client.complete(prompt).text.endswith("user: Bye")


def test_a_part_that_no_rewrite_can_save_is_refused_by_name(scripted):
    _, server = scripted(chat_template="{{ messages[-1].content }}")
    with refused("INVALID_ARGUMENT", "TEMPLATE_REJECTED", "chat.messages[0]") as caught:
        server.client.tokenize(messages=[*user("Hi"), {"role": "assistant", "content": "Yes?"}])
    assert "would drop this user message's content" in caught.value.message


def test_a_template_that_drops_calls_gets_them_spelled_out(scripted):
    template = "{{ tools | tojson }}" + CHATML.replace("END", "<|im_end|>")
    _, server = scripted(settings={"tool_format": "hermes"}, chat_template=template)
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
    chat = [*user("Hi"), call, {"role": "tool", "content": "1"}]
    assert f"assistant\n{CALL}<|im_end|>" in server.client.tokenize(messages=chat, tools=TOOLS).text


def test_ids_and_schemas_that_a_template_cannot_take_are_rewritten(serve):
    calls = [{"id": each, "name": "now"} for each in ("call_abc123", "call_def456")]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": c["id"][-3:]} for c in calls]
    chat = [*user("Hi"), {"role": "assistant", "tool_calls": calls}, *reversed(results)]
    text = serve("mistralai-Mistral-Nemo-Instruct-2407").client.tokenize(messages=chat).text
    first, second = re.findall(r'"id": "(\w{9})"', text)
    assert re.findall(r'"content": (\d+), "call_id": "(\w+)"', text) == [
        ("123", first),
        ("456", second),
    ]

    apart = [{"role": "assistant", "tool_calls": [call]} for call in calls]
    client = serve("mistralai-Mistral-Nemo-Instruct-2407").client
    text = client.tokenize(messages=[*user("Hi"), *apart, *results]).text
    assert re.findall(r'"call_id": "(\w+)"', text) == re.findall(r'"id": "(\w{9})"', text)

    tools = [{"name": "f", "parameters": record(note={"type": ["string", "null"]})}]
    client = serve("NousResearch-Hermes-3-Llama-3.1-8B-tool_use").client
    assert "f(note: str)" in client.tokenize(messages=user("Hi"), tools=tools).text


def test_messages_and_tools_as_openai_writes_them(serve):
    class Dumped(pydantic.BaseModel, extra="allow"):
        role: str = "assistant"

    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    empty = {"content": None, "refusal": None, "annotations": [], "audio": None}
    answer = Dumped(**empty, function_call=None, tool_calls=[call], reasoning_content="Hm")
    parts = [{"type": "text", "text": "Add"}, {"type": "text", "text": "one."}]
    chat = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    result = {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "2"}]}
    tools = [{"type": "function", "function": {**TOOLS[0], "strict": True, "description": None}}]
    client = serve(QWEN).client
    for message in (answer, answer.model_dump()):
        text = client.tokenize(messages=[*chat, message, result], tools=tools).text
        assert text.startswith("<|im_start|>system\nBe brief.")
        assert (
            f"Add\none.<|im_end|>\n<|im_start|>assistant\n<think>\nHm\n</think>\n\n{CALL}" in text
        )
        assert "<tool_response>\n2\n" in text
    with pytest.raises(ValueError, match="a part of type 'image_url'"):
        client.tokenize(messages=[{"role": "user", "content": [{"type": "image_url"}]}])
