"""Tool calls and thinking through the server, with real templates and exact answers."""

import json
import re

import jsonschema
import pytest

from tests.support.families import CALL, END, QWEN, TOOLS, calls_of
from tests.support.real_templates import real_templates
from tests.support.reference import user
from tests.support.schemas import SMALL, few, record
from tests.support.servers import refused, run_command
from tokenwire import FinishReason

QWQ = "Qwen-QwQ-32B"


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


XML_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("template", "opener", "call"), [(QWEN, "<think>\n", CALL), ("Qwen3.5-4B", "", XML_CALL)]
)
def test_a_call_inside_the_thinking_counts_if_nothing_follows(
    serve, template, opener, call, strict
):
    ask = serve(template, "added")
    tools = [TOOLS[0] | {"strict": strict}]
    options = {"tools": tools, "template_args": {"enable_thinking": True}}
    for ending in ("", "\n</think>", "\n</think>\n\n"):
        answer = ask(f"{opener}I will add.\n\n{call}\n{call}{ending}", **options)
        assert (answer.reasoning, answer.text) == ("I will add.", "")
        assert calls_of(answer) == [("add", '{"a": 1}')] * 2
        assert answer.finish_reason == FinishReason.FINISH_REASON_TOOL_CALLS

    answer = ask(f"{opener}Say {call}\n</think>\n\n{call}", **options)
    assert (answer.reasoning, calls_of(answer)) == (f"Say {call}", [("add", '{"a": 1}')])
    for thought in (f"Say {call}", f"{call} or not", call[:-25]):
        answer = ask(f"{opener}{thought}\n</think>\n\nNo.", **options)
        assert (answer.reasoning, answer.text, calls_of(answer)) == (thought, "No.", [])
    # A limit may have cut the thought just there.
    length = len(ask.model.tokenizer.encode(opener + call))
    answer = ask(opener + call, max_tokens=length, **options)
    assert (answer.reasoning, calls_of(answer)) == (call, [])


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
        assert len(answer.tool_calls) == 1 or tool_choice == "required"
        for name, arguments in calls_of(answer):
            assert tool_choice in (name, "required")
            schema = record(a=SMALL) if name == "add" else {"const": {}}
            jsonschema.validate(json.loads(arguments), schema)


def test_with_a_constraint_the_model_may_still_call(serve):
    ask = serve(QWEN, "added")
    assert calls_of(ask(CALL, tools=TOOLS, choices=["yes"])) == [("add", '{"a": 1}')]
    assert ask("yes", tools=TOOLS, choices=["yes"]).text == "yes"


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


def test_instructions_show_a_blank_call_of_each_real_tool(serve):
    client = serve("microsoft-Phi-3.5-mini-instruct", tool_format="hermes").client
    line = record(sku={"type": ["string", "null"]}, count={"$ref": "#/$defs/count"})
    order = record(lines=few(line), gift={"type": "boolean"}) | {"$defs": {"count": SMALL}}
    tools = [{"name": "order", "parameters": order}, {"name": "now"}]
    prompt = client.tokenize(messages=user("Hi"), tools=tools).text
    assert [json.loads(each) for each in re.findall("<tool_call>\n(.*)\n", prompt)] == [
        {"name": "order", "arguments": {"lines": [{"sku": "...", "count": 0}], "gift": False}},
        {"name": "now", "arguments": {}},
    ]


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


def test_a_strict_tool_is_enforced_though_the_model_need_not_call(serve, markers):
    ask, tools = serve(QWEN, markers), [TOOLS[0] | {"strict": True}, TOOLS[1]]
    wrong = CALL.replace('"a": 1', '"b": 1')
    assert calls_of(ask(wrong, tools=TOOLS)) == [("add", '{"b": 1}')]
    answer = ask(f"On it.\n{wrong}", tools=tools)
    [(name, arguments)] = calls_of(answer)
    assert (answer.text, name) == ("On it.", "add")
    jsonschema.validate(json.loads(arguments), record(a=SMALL))
    answer = ask("<think>Hm</think>\n\nNo need for {any} <b>call</b>.", tools=tools)
    assert (answer.reasoning, answer.text) == ("Hm", "No need for {any} <b>call</b>.")
    assert answer.finish_reason == FinishReason.FINISH_REASON_EOS


def test_a_budget_closes_the_thinking_block(serve, markers):
    ask, endless = serve(QWEN, markers), "<think>" + " one" * 20
    if markers == "spelled":
        with refused("UNIMPLEMENTED", "UNSUPPORTED", "stopping.max_reasoning_tokens"):
            ask(endless, max_reasoning_tokens=3)
        return
    answer = ask(endless, max_reasoning_tokens=3, max_tokens=9)
    assert (answer.reasoning, answer.text) == (" one one one", " one one one one")
    answer = ask("<think> one</think>\n\nYes", max_reasoning_tokens=3)
    assert (answer.reasoning, answer.text) == (" one", "Yes")
    assert ask("No thought", max_reasoning_tokens=0).text == "No thought"
    assert ask(endless, max_reasoning_tokens=1, choices=["yes"]).text == "yes"
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "stopping.max_reasoning_tokens"):
        ask("", max_reasoning_tokens=-1)
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "stopping.suppress_eos"):
        ask("", max_reasoning_tokens=0, tools=TOOLS, suppress_eos=True)


@pytest.mark.parametrize("template", [QWEN, "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"])
def test_the_command_line_turns_thinking_off_whether_or_not_the_template_can(
    scripted, tokenizers, template
):
    model, server = scripted(tokenizers("added"), chat_template=real_templates()[template])
    model.script(server.client.tokenize(messages=user("Hi")).text, "<think>" * (template == QWEN))
    command = ("generate", "--chat", "Hi", "--max-tokens", 6, "--target", server.target)
    thinking, plain = run_command(*command), run_command(*command, "--no-thinking")
    assert (thinking.stdout.strip(), set(thinking.stderr)) == ("", {"a"})
    assert (set(plain.stdout.strip()), plain.stderr) == ({"a"}, "")


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("meta-llama-Llama-3.1-8B-Instruct", {"name": "add"}),
        (QWEN, {"name": "<tool_call>[]</tool_call>"}),
        (QWEN, {"name": "<tool_call>{'name': 'now'}</tool_call>"}),
    ],
)
def test_constrained_text_is_never_taken_for_a_call(serve, markers, template, value):
    ask, text = serve(template, markers), json.dumps(value, separators=(",", ":"))
    answer = ask(text, tools=TOOLS, json_schema={"const": value})
    assert (answer.text, answer.finish_reason) == (text, FinishReason.FINISH_REASON_EOS)
    inner = 'See <tool_call>{"name": "now"}</tool_call>\n'
    assert ask(inner, tools=TOOLS, choices=[inner]).message["content"] == inner
