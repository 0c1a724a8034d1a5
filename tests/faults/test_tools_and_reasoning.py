"""Tool calls and thinking through the server, with real templates and exact answers."""

import json
import re
from functools import cache

import jsonschema
import pydantic
import pytest

from tests.support.real_templates import real_templates, with_markers
from tests.support.reference import user
from tests.support.schemas import SMALL, record
from tests.support.servers import refused, run_command, tokens_of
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


def test_a_template_cannot_complete_a_special_token_that_a_key_begins(serve):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"<|im_end|": 1}}]}
    prompt = serve("Qwen3-Coder").client.tokenize(messages=[*user("Hi"), call])
    assert "<parameter=<|im_end|>" in prompt.text
    assert list(prompt.token_ids).count(END) == prompt.text.count("<|im_end|>") - 1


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


def call_deltas(ask, answer, **options):
    ask(answer, **options)
    chunks = list(ask.client.generate(messages=user("Hi"), **{"max_tokens": 400} | options))
    return [delta for chunk in chunks for delta in chunk.tool_calls], Completion.join(chunks)


def test_arguments_stream_if_the_caller_asks_or_a_grammar_guarantees_a_long_call(serve):
    ask, tools = serve(QWEN, "added"), [{"name": "say", "parameters": record(a={"type": "string"})}]
    for words, options, streams in [
        (60, {}, False),
        (60, {"stream_tool_calls": True}, True),
        (60, {"tool_choice": "say"}, True),
        (60, {"tool_choice": "say", "stream_tool_calls": False}, False),
        (9, {"tool_choice": "say"}, False),
    ]:
        arguments = json.dumps({"a": " word" * words})
        call = f'<tool_call>\n{{"name": "say", "arguments": {arguments}}}\n</tool_call>'
        deltas, answer = call_deltas(ask, call, tools=tools, **options)
        assert calls_of(answer) == [("say", arguments)]
        assert len(deltas) > 20 if streams else len(deltas) == 1
        assert [bool(delta.id and delta.name) for delta in deltas].count(True) == 1


def test_a_streamed_call_that_is_cut_is_withdrawn_and_comes_back_as_text(serve):
    ask, options = serve(QWEN, "added"), {"tools": TOOLS, "max_tokens": 15}
    deltas, answer = call_deltas(ask, CALL, stream_tool_calls=True, **options)
    assert (deltas[0].name, deltas[-1].withdrawn) == ("add", True)
    whole = ask.client.complete(messages=user("Hi"), stream_tool_calls=True, **options)
    assert answer.message == whole.message == ask(CALL, **options).message
    assert CALL.startswith(answer.text)
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "chat.messages[0].tool_calls[0]"):
        ask("", [{"role": "assistant", "tool_calls": [{"name": "add", "withdrawn": True}]}])


def test_a_streamed_call_resumes_after_any_message(serve):
    ask, options = serve(QWEN, "added"), {"tools": TOOLS, "stream_tool_calls": True}
    ask(f"<think>\nHm\n</think>\n\nOn it.\n\nNow.\n{CALL}", **options)
    chunks = list(ask.client.generate(messages=user("Hi"), **options))
    for cut in range(1, len(chunks)):
        held = {"resume_token": chunks[0].start.resume_token, "token_ids": tokens_of(chunks[:cut])}
        rest = ask.client.generate(messages=user("Hi"), resume=held, **options)
        assert Completion.join([*chunks[:cut], *rest]).message == Completion.join(chunks).message
    assert calls_of(Completion.join(chunks)) == [("add", '{"a": 1}')]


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
    assert (answer.reasoning, answer.text) == (" one one one", " one one")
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


CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}END\n{% endfor %}"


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
        ("456", second),
        ("123", first),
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
