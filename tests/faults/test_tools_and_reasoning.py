"""Tool calls and thinking through the server, with real templates and exact answers."""

import json
from functools import cache

import jsonschema
import pytest

from tests.support.real_templates import real_templates, with_markers
from tests.support.reference import user
from tests.support.schemas import SMALL, record
from tests.support.servers import refused
from tokenwire import Completion, FinishReason

END = 2
QWEN, QWQ = "Qwen-Qwen3-0.6B", "Qwen-QwQ-32B"
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]")
TOOLS = [{"name": "add", "parameters": record(a=SMALL)}, {"name": "now"}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


@pytest.fixture(scope="module")
def tokenizers(tokenizer_folder, byte_level):
    @cache
    def build(kind):
        if kind == "spelled":
            return byte_level
        return with_markers(tokenizer_folder, MARKERS, special=kind == "special")

    return build


@pytest.fixture(params=["spelled", "added", "special"])
def markers(request):
    """Give each form of a marker in a vocabulary: spelled out, a plain token or a special token."""
    return request.param


@pytest.fixture
def serve(scripted, tokenizers):
    """Give `ask(answer, **options)`, with the model scripted to give that answer."""

    def start(template, markers="spelled", **settings):
        source = real_templates()[template]
        model, server = scripted(tokenizers(markers), settings, chat_template=source)

        def ask(answer, messages=None, **options):
            messages = messages or user("Hi")
            shown = {name: options.get(name) for name in PROMPT_OPTIONS}
            model.script(server.client.tokenize(messages=messages, **shown).text, answer, END)
            options = {"messages": messages, "max_tokens": 200} | options
            return Completion.join(server.client.generate(**options))

        ask.client, ask.model = server.client, model
        return ask

    return start


PROMPT_OPTIONS = ("tools", "tool_choice", "template_args", "continue_final_message")


def calls_of(answer):
    return [(call.name, call.arguments) for call in answer.tool_calls]


def test_thinking_text_and_calls_are_told_apart(serve, markers):
    ask = serve(QWEN, markers)
    answer = ask(f"<think>\nstop {CALL}</think>\n\nOn it.{CALL}\n{CALL}", tools=TOOLS, stop="add")
    assert (answer.reasoning, answer.text) == (f"stop {CALL}", "On it.")
    assert calls_of(answer) == [("add", '{"a": 1}')] * 2
    assert answer.finish_reason == FinishReason.FINISH_REASON_TOOL_CALLS

    first, second = answer.tool_calls
    result = {"role": "tool", "tool_call_id": first.id, "content": "1"}
    rendered = ask.client.tokenize(messages=[*user("Hi"), answer.message, result], tools=TOOLS).text
    assert f"</think>\n\nOn it.\n{CALL}\n{CALL}<|im_end|>" in rendered
    assert first.id != second.id


def test_a_call_that_is_cut_or_not_wanted_is_text(serve, markers):
    ask = serve(QWEN, markers)
    answer = ask(CALL, tools=TOOLS, max_tokens=12)
    assert answer.text.startswith('<tool_call>\n{"name"')
    assert (calls_of(answer), answer.finish_reason) == ([], FinishReason.FINISH_REASON_MAX_TOKENS)
    answer = ask(CALL, tools=TOOLS, tool_choice="none", keep_special_tokens=True)
    assert (answer.text, calls_of(answer)) == (f"{CALL}<|im_end|>", [])
    assert (
        "add" not in ask.client.tokenize(messages=user("Hi"), tools=TOOLS, tool_choice="none").text
    )


def test_a_call_resumes_at_any_token_with_the_same_id(serve):
    ask = serve(QWEN)
    written = f"<think>Hm</think>\n\n{CALL}"
    whole = ask(written, tools=TOOLS)
    token, released = whole.choices[0].start.resume_token, []
    for cut in range(len(whole.token_ids) + 1):
        rest = ask(
            written, tools=TOOLS, resume={"resume_token": token, "token_ids": whole.token_ids[:cut]}
        )
        assert rest.finish_reason == FinishReason.FINISH_REASON_TOOL_CALLS
        released.append(rest.tool_calls)
    # A resumed stream delivers the tool call, unless its caller has already received it.
    with_call = released.index([])
    assert released[:with_call] == [whole.tool_calls] * with_call
    assert ask.client.detokenize(whole.token_ids[:with_call]).endswith("}}")
    with refused("FAILED_PRECONDITION", "RESUME_MISMATCH"):
        ask(written, tools=TOOLS, tool_choice="required", resume={"resume_token": token})


@pytest.mark.parametrize(
    ("template", "written", "options"),
    [
        (QWEN, "<think>\n{free} text</think>\n\n", {}),
        (QWQ, "{free} text</think>\n\n", {"template_args": {"enable_thinking": True}}),
    ],
    ids=["the model opens it", "the template opens it"],
)
def test_a_constraint_starts_after_the_thinking(serve, markers, template, written, options):
    answer = serve(template, markers)(f"{written}chatter", choices=["yes"], **options)
    assert (answer.reasoning, answer.text) == ("{free} text", "yes")
    assert answer.finish_reason == FinishReason.FINISH_REASON_EOS


def test_a_switch_turns_thinking_off(serve):
    ask, off = serve(QWEN), {"template_args": {"enable_thinking": False}}
    assert ask.client.tokenize(messages=user("Hi"), **off).text.endswith("<think>\n\n</think>\n\n")
    assert ask("<think>x</think>", **off).text == "<think>x</think>"
    assert ask("<think>x</think>", choices=["yes"], **off).text == "yes"
    for name in ("enable_thinkng", "messages", "chat_template"):
        with refused("INVALID_ARGUMENT", "INVALID_FIELD", "chat.template_args_json") as caught:
            ask("", template_args={name: "x"})
        assert "enable_thinking" in caught.value.message.partition("it takes")[2]


def test_a_continued_message_may_be_inside_its_thinking(serve):
    ask = serve("deepseek-ai-DeepSeek-R1-Distill-Llama-8B")
    for begun, expected in [("<think>So", (" yes", "Done")), ("Well", ("", " yes</think>Done"))]:
        chat = [*user("Hi"), {"role": "assistant", "content": begun}]
        answer = ask(" yes</think>Done", chat, continue_final_message=True)
        assert (answer.reasoning, answer.text) == expected


@pytest.mark.parametrize(
    "template",
    [
        "Qwen-Qwen2.5-7B-Instruct",
        "meta-llama-Llama-3.1-8B-Instruct",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "unsloth-mistral-Devstral-Small-2507",
    ],
)
def test_a_model_that_will_not_call_is_made_to(serve, markers, template):
    ask = serve(template, markers)
    for tool_choice in ("add", "required"):
        bias = {END: 60} | dict.fromkeys(ask.model.tokenizer.encode("]"), 60)
        options = {"tool_choice": tool_choice, "temperature": 1, "seed": 0, "logit_bias": bias}
        answer = ask("No.", tools=TOOLS, **options)
        assert (answer.text, answer.finish_reason) == ("", FinishReason.FINISH_REASON_TOOL_CALLS)
        [(name, arguments)] = calls_of(answer)
        assert tool_choice in (name, "required")
        schema = record(a=SMALL) if name == "add" else {"const": {}}
        jsonschema.validate(json.loads(arguments), schema)


def test_with_a_constraint_the_model_may_still_call(serve):
    ask = serve(QWEN, "added")
    assert calls_of(ask(CALL, tools=TOOLS, choices=["yes"])) == [("add", '{"a": 1}')]
    assert ask("yes", tools=TOOLS, choices=["yes"]).text == "yes"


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


def test_tools_need_a_known_format_or_the_flag(serve):
    toolless = "microsoft-Phi-3.5-mini-instruct"
    with refused("UNIMPLEMENTED", "UNSUPPORTED", "chat.tools") as caught:
        serve(toolless)("", tools=TOOLS)
    assert "--tool-format" in caught.value.message
    with refused("UNIMPLEMENTED", "UNSUPPORTED", "chat.messages[0]"):
        serve(QWEN, tool_format="none")("", [{"role": "tool", "content": "1"}])
    ask = serve(toolless, tool_format="hermes", reasoning_format="think")
    answer = ask(f"<think>Hm</think>{CALL}", tools=TOOLS)
    assert (answer.reasoning, calls_of(answer)) == ("Hm", [("add", '{"a": 1}')])
    assert '"name": "now"' in ask.client.tokenize(messages=user("Hi"), tools=TOOLS).text


def test_a_second_template_is_used_for_chats_with_tools(scripted):
    second = real_templates()["NousResearch-Hermes-3-Llama-3.1-8B-tool_use"]
    _, server = scripted(chat_template="{{ messages[0].content }}", tool_template=second)
    assert server.client.get_model().tool_format == "hermes"
    assert server.client.tokenize(messages=user("Hi")).text == "Hi"
    assert "<tools>" in server.client.tokenize(messages=user("Hi"), tools=TOOLS).text


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"tools": [{"name": "a b"}]}, "chat.tools[0].name"),
        ({"tools": [{"name": "f"}] * 2}, "chat.tools[1].name"),
        ({"tools": [{"name": "f", "parameters": "{"}]}, "chat.tools[0].parameters_json"),
        ({"tools": [{"name": "f", "parameters": SMALL}]}, "chat.tools[0].parameters_json"),
        (
            {"tools": [{"name": "f", "parameters": '{"a":"\\ud800"}'}]},
            "chat.tools[0].parameters_json",
        ),
        (
            {
                "tools": [*TOOLS, {"name": "f", "parameters": {"not": {}}}],
                "tool_choice": "required",
            },
            "chat.tools[2].parameters_json",
        ),
        ({"tools": TOOLS, "tool_choice": "absent"}, "chat.tool_choice.name"),
        ({"tool_choice": "required"}, "chat.tool_choice.mode"),
        ({"tools": TOOLS, "tool_choice": "now", "regex": "a"}, "constraint"),
        ({"tools": TOOLS, "tool_choice": "now", "min_tokens": 1}, "stopping.min_tokens"),
        ({"template_args": [1]}, "chat.template_args_json"),
        ({"messages": [{**user("Hi")[0], "reasoning": "x"}]}, "chat.messages[0].reasoning"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "x"}]}]},
            "chat.messages[0].tool_calls[0].arguments",
        ),
    ],
)
def test_a_bad_chat_is_refused_by_field(serve, options, field):
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", field):
        serve(QWEN).client.complete(**{"messages": user("Hi")} | options)


def test_thinking_that_a_regex_took_for_its_text_stays_text(serve, markers):
    ask, spelled = serve(QWEN, markers), ["<", "think", ">hm</", "think", ">"]
    prompt = ask.client.tokenize(messages=user("Hi")).text
    ask.model.script(prompt, *spelled, END)
    answer = ask.client.complete(messages=user("Hi"), regex=".{3,20}")
    assert (answer.reasoning, answer.text) == ("", "".join(spelled))


def test_on_llama_3_a_schema_beside_tools_can_still_be_answered(serve):
    ask = serve("meta-llama-Llama-3.1-8B-Instruct")
    assert ask('{"b":1}', tools=TOOLS, json_schema=record(b=SMALL)).parsed == {"b": 1}
