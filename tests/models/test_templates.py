"""Tool calls and reasoning through a server, for each chat template in llama.cpp's source.

What a family's model writes is taken from how its own template writes a history.
"""

import gc
import json
import re
from os.path import commonprefix
from unittest import mock

import jsonschema
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.families import Speaker, all_markers
from tests.support.real_templates import (
    NAMED_TOKENS,
    chat_format,
    marker_tokenizers,
    real_templates,
)
from tests.support.reference import user
from tests.support.schemas import SCHEMAS, SMALL, WORD, few, record
from tests.support.servers import refused
from tokenwire import FinishReason

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
PLACE = record(lat=NUMBER, tags={"type": "array", "items": TEXT})
NOTE = TEXT | {"maxLength": 255, "pattern": "^.{1,200}$"}
PLAN = record(code=TEXT, days=NUMBER, note=NOTE, place=PLACE, rain={"type": "boolean"})
TOOLS = [
    {"name": "plan", "description": "Plans.", "parameters": PLAN},
    {"name": "plan_b", "description": "Flees.", "parameters": record(to=TEXT)},
]
STRICT_TOOLS = [tool | {"strict": True} for tool in TOOLS]
ARGUMENTS = {
    "code": "42",
    "days": 42,
    "note": "a < b  é",
    "place": {"lat": -3, "tags": ["x y"]},
    "rain": True,
}
CALLS = [("plan", ARGUMENTS), ("plan_b", {"to": "Oslo"})]
WITH_TOOLS = [name for name in real_templates() if chat_format(name).calls]
ONE_OF_EACH = list({chat_format(name).tool_format: name for name in reversed(WITH_TOOLS)}.values())
# transformers cannot have these write a call, so it is as the model's card or its prompt has it.
PYTHONIC = '<|tool_call_start|>[plan_b(to="Oslo")]<|tool_call_end|>'
JSON = '{"name": "plan_b", "arguments": {"to": "Oslo"}}'
R1 = (
    "</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>plan_b\n"
    '```json\n{"to": "Oslo"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>'
)
FROM_CARDS = {
    "HuggingFaceTB-SmolLM3-3B": f"<tool_call>\n{JSON}\n</tool_call>",
    "LFM2-8B-A1B": PYTHONIC,
    "LFM2.5-Instruct": PYTHONIC,
    "ibm-granite-granite-3.3-2B-Instruct": f"<|tool_call|>[{JSON}]",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": R1,
    "llama-cpp-deepseek-r1": R1,
    "CohereForAI-c4ai-command-r-plus-tool_use": (
        'Action: ```json\n[\n  {\n    "tool_name": "plan_b",\n    "parameters": {"to": "Oslo"}}]```'
    ),
}
ONE_CALL_AT_A_TIME = ("llama3", "harmony", "gigachat", "muse")
MAJOR_FAMILIES = [
    "Qwen3.5-4B",
    "Qwen3-Coder",
    "GLM-4.6",
    "GLM-4.7-Flash",
    "google-gemma-4-31B-it",
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-V4",
    "MiniMax-M2",
    "Kimi-K2-Thinking",
    "Kimi-K3",
    "LFM2.5-VL",
    "Cohere2MoE",
]


@pytest.fixture(scope="module")
def tokenizers(tokenizer_folder, byte_level):
    return marker_tokenizers(tokenizer_folder, byte_level, all_markers())


@pytest.fixture
def speaker(scripted, tokenizers):
    gc.collect()  # The servers of earlier tests hold their grammar workers in reference cycles.

    def start(name, markers="special"):
        template = real_templates()[name]
        return Speaker(*scripted(tokenizers(markers), chat_template=template, context_length=2**16))

    return start


def rendered(name, messages, **options):
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    # Kimi's template changes a list, which transformers' sandbox forbids.
    with mock.patch("jinja2.sandbox.modifies_known_mutable", return_value=False):
        options |= {"chat_template": real_templates()[name], **NAMED_TOKENS}
        return render_jinja_template([messages], tools, **options)[0][0].rpartition("Hi")[2]


def written(name, calls):
    """Return a thought and the calls as the template writes them, from the end of its prompt."""
    made = [
        {"id": f"abcdefgh{i}", "type": "function", "function": {"name": tool, "arguments": given}}
        for i, (tool, given) in enumerate(calls)
    ]
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Um")
    message = {"role": "assistant", "content": "", "tool_calls": made, **thought}
    prompt = rendered(name, user("Hi"), add_generation_prompt=True)
    whole = rendered(name, [*user("Hi"), message])
    text = whole.removeprefix(re.sub(r"<[^>]*$", "", commonprefix([prompt, whole])))  # noqa: RUF071
    # A history may lack the block that a prompt opens, or have one that the prompt has closed.
    if not (thinking := chat_format(name).thinking):
        return text
    if prompt.rstrip().endswith(thinking.closer):
        return (
            text.split(thinking.closer, 1)[-1]
            if "Um" in text
            else text.removeprefix(thinking.closer)
        )
    is_open = prompt.rstrip().endswith(thinking.opener) and thinking.closer not in text
    return thinking.closer * is_open + text


def calls_of(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]


def test_sixty_templates_have_tools():
    mentioning = [name for name, source in real_templates().items() if "tool" in source]
    assert len({*mentioning} & {*WITH_TOOLS}) >= 60


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_calls_that_a_template_writes_are_read_and_go_back_into_the_history(speaker, name):
    model, calls = speaker(name), CALLS
    if chat_format(name).tool_format in ONE_CALL_AT_A_TIME or name in FROM_CARDS:
        calls = CALLS[1:] if name in FROM_CARDS else CALLS[:1]
    text = FROM_CARDS.get(name) or written(name, calls)
    answer = model.ask(text, tools=TOOLS)
    assert calls_of(answer) == calls
    assert answer.finish_reason == FinishReason.FINISH_REASON_TOOL_CALLS
    assert answer.reasoning == ("Um" if "Um" in text else "")
    assert not re.search("plan|Oslo|Um", answer.text)

    results = [
        {"role": "tool", "tool_call_id": c.id, "content": f"Done{c.index}"}
        for c in answer.tool_calls
    ]
    prompt = model.client.tokenize(
        messages=[*user("Hi"), answer.message, *results], tools=TOOLS
    ).text
    assert all(result["content"] in prompt for result in results)
    assert all(word in prompt for word in ["Flees.", "x y" if "x y" in text else "Oslo"])


@pytest.mark.parametrize("name", MAJOR_FAMILIES)
def test_a_grammar_admits_the_calls_that_the_template_writes(speaker, name):
    model, text = speaker(name), written(name, CALLS)
    assert calls_of(model.ask(text, tools=TOOLS, tool_choice="required")) == CALLS
    assert calls_of(model.ask(text, tools=TOOLS, tool_choice="plan")) == CALLS[:1]
    assert calls_of(model.ask(text, tools=STRICT_TOOLS)) == CALLS
    assert calls_of(model.ask(text, tools=[STRICT_TOOLS[1], TOOLS[0]])) == CALLS
    # Beside a constraint, only the grammar's own whitespace comes before a call.
    text = re.sub(r"</think>\s+", "</think>", text.lstrip())
    assert calls_of(model.ask(text, tools=TOOLS, choices=["no"])) == CALLS


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_with_strict_tools_the_model_may_answer_or_call(speaker, name):
    model, formats = speaker(name), chat_format(name)
    prompt = model.client.tokenize(messages=user("Hi"), tools=TOOLS).text
    start = text_opener = ""
    if thinking := formats.thinking:
        start = (thinking.closer + thinking.gap) * prompt.rstrip().endswith(thinking.opener)
        text_opener = "".join(thinking.text_openers[:1])
    answer = model.ask(f"{start}{text_opener}[A] plan: no.", tools=STRICT_TOOLS)
    assert (answer.text, answer.finish_reason) == ("[A] plan: no.", FinishReason.FINISH_REASON_EOS)

    start += text_opener * bool(thinking and thinking.calls_end_text)
    for arguments in ({"to": "Oslo"}, {"from": 1}):
        call = formats.calls.write([{"name": "plan_b", "arguments": arguments}])
        tools = [{"name": "plan_b", "parameters": record(to={"enum": ["Oslo"]}), "strict": True}]
        first, *others = calls_of(model.ask(start + call, tools=tools, temperature=1, seed=0))
        assert [first, *others] == CALLS[1:] * (1 + len(others))


def test_a_strict_call_is_steered_however_the_model_begins_it(speaker):
    model = speaker("meta-llama-Llama-3.1-8B-Instruct")
    tools = [{"name": "f", "parameters": record(to={"enum": ["Oslo"]}), "strict": True}]
    for call in ('{"name":"f","parameters":{"to":1}}', '{"type": "function", "name": "f"}'):
        answer = model.ask(call, tools=tools)
        assert calls_of(answer) in ([], [("f", {"to": "Oslo"})])
        assert answer.text != call


def test_a_continued_message_with_a_constraint_may_go_on_to_a_call(speaker):
    chat = [*user("Hi"), {"role": "assistant", "content": "Well"}]
    call = "<|end|><|start|>assistant<|channel|>commentary to=functions.plan_b <|constrain|>json"
    options = {"tools": TOOLS, "choices": ["no"], "continue_final_message": True}
    answer = speaker("openai-gpt-oss-120b").ask(call + '<|message|>{"to": "Oslo"}', chat, **options)
    assert (answer.text, calls_of(answer)) == ("", CALLS[1:])


@pytest.mark.parametrize("name", ["openai-gpt-oss-120b", "Kimi-K3", "Cohere2MoE"])
def test_a_constrained_text_comes_without_the_markers_around_it(speaker, name):
    options = {"tools": TOOLS, "choices": ["no"], "max_reasoning_tokens": 0}
    model, opener = speaker(name), chat_format(name).thinking
    start = "" if "gpt" in name else opener.closer
    assert model.ask(f"{start}{opener.text_openers[0]}no", **options).message["content"] == "no"


def test_a_key_with_brackets_can_be_written_and_one_that_no_tag_can_hold_is_refused(speaker):
    name, call = "google-gemma-4-31B-it", ("f", {"filter[name]": "x"})
    tools = [{"name": "f", "parameters": record(**{"filter[name]": TEXT})}]
    assert calls_of(speaker(name).ask(written(name, [call]), tools=tools, tool_choice="f")) == [
        call
    ]
    tools = [{"name": "f", "parameters": {"properties": {"a<b": TEXT}}}]
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "chat.tools"):
        speaker("Qwen3-Coder").ask("", tools=tools, tool_choice="f")


def test_rules_that_outgrow_their_schemas_are_refused(speaker):
    wide = {"enum": [f"value {i}" for i in range(2000)]}
    unions = {f"k{i}": {"anyOf": [{"$ref": "#/$defs/wide"}, {"const": i}]} for i in range(200)}
    tools = [{"name": "f", "parameters": record(**unions) | {"$defs": {"wide": wide}}}]
    with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED", "chat.tools") as caught:
        speaker("Qwen3-Coder").ask("", tools=tools, tool_choice="f")
    assert "characters of grammar" in caught.value.message


KINDS = ["boolean", "bare integer", "length", "pattern", "date", "enum", "mixed enum", "nested"]
KINDS += ["optional", "nullable", "list of records", "tuple", "any of", "special text"]
VARIED = record(**{kind.replace(" ", "_"): SCHEMAS[kind] for kind in KINDS}, maybe=WORD)
VARIED["required"].remove("maybe")
VARIED["properties"]["tree"] = {"$ref": "#/$defs/tree"}
VARIED["$defs"] = {"tree": record(v=SMALL, under=few({"$ref": "#/$defs/tree"}) | {"maxItems": 1})}


@pytest.mark.parametrize(
    ("name", "markers"),
    [(name, "special") for name in ONE_OF_EACH]
    + [(name, kind) for name in MAJOR_FAMILIES[::3] for kind in ("added", "spelled")],
)
def test_a_model_that_writes_at_random_is_held_to_the_schema(speaker, name, markers):
    model, tools = speaker(name, markers), [{"name": "varied", "parameters": VARIED}]
    options = {"temperature": 100, "seed": 1, "max_reasoning_tokens": 0, "max_tokens": 900}
    pieces = enumerate(model.model.tokenizer.vocabulary.pieces)
    options["logit_bias"] = {token: -100 for token, piece in pieces if piece.isspace()}
    answer = model.ask("", tools=tools, tool_choice="varied", **options)
    assert (answer.text, answer.finish_reason) == ("", FinishReason.FINISH_REASON_TOOL_CALLS)
    [(tool, arguments)] = calls_of(answer)
    assert tool == "varied"
    jsonschema.validate(arguments, VARIED, format_checker=jsonschema.FormatChecker())


THINKERS = list({chat_format(name).reasoning_format: name for name in real_templates()}.values())


@pytest.mark.parametrize("name", [each for each in THINKERS if chat_format(each).thinking])
def test_an_answer_follows_its_thinking_with_and_without_a_budget(speaker, name):
    model, syntax = speaker(name), chat_format(name).thinking
    options = {
        "template_args": {"reasoning_effort": "high"}
        if "Hy3" in name
        else {"enable_thinking": True}
    }
    prompt = model.client.tokenize(messages=user("Hi"), **options).text
    opener = "" if prompt.rstrip().endswith(syntax.opener) else syntax.opener
    rest = syntax.closer + syntax.gap + "".join(syntax.text_openers[:1]) + "Yes, sir."
    answer = model.ask(f"{opener}one two three four{rest}", **options)
    assert (answer.reasoning, answer.text) == ("one two three four", "Yes, sir.")

    def thinks_on(ids):
        said = model.said(ids).decode()
        model.text = (
            f"{opener}one two three four" if syntax.closer not in said else f"{opener}{kept}{rest}"
        )
        return model.next_token(ids)

    model.model.runner.next_token = thinks_on
    has_token = syntax.closer.startswith(tuple(all_markers()))
    for budget, kept in [(0, ""), (2, "one two")][: 1 + has_token]:
        answer = model.ask("", max_reasoning_tokens=budget, **options)
        assert (answer.reasoning, answer.text) == (kept, "Yes, sir.")
        assert answer.finish_reason == FinishReason.FINISH_REASON_EOS


# These need variables of their own, or content that is not a chat's.
REFUSING = [name for name in real_templates() if re.search("-tts|firefunction|translate", name)]
INSTRUCTED = ["system", "system", "developer", "user", "assistant", "developer", "system", "user"]


@pytest.mark.parametrize("name", real_templates())
def test_no_part_of_a_chat_vanishes(speaker, name):
    model = speaker(name)
    messages = [{"role": role, "content": f"Said{i}."} for i, role in enumerate(INSTRUCTED)]
    chats = [(messages, None), ([*messages, {"role": "system", "content": "Said9."}], None)]
    if chat_format(name).calls:
        ids = [f"call_abc{i}" for i in range(3)]
        calls = [
            {"id": each, "name": "plan_b", "arguments": {"to": f"Said{each}."}} for each in ids
        ]
        results = [{"role": "tool", "tool_call_id": i, "content": f"Said{i}done."} for i in ids]
        loop = [
            *messages,
            {"role": "assistant", "content": "SaidA.", "reasoning": "Um", "tool_calls": calls[:2]},
            *reversed(results[:2]),
            {"role": "assistant", "content": "SaidB.", "tool_calls": calls[2:]},
            results[2],
        ]
        later = [{"role": "assistant", "content": "SaidC."}, *user("SaidD.")]
        chats += [(loop, TOOLS), ([*loop, *later], TOOLS), ([*loop, *later], None)]
    for chat, tools in chats:
        if name in REFUSING:
            with refused("INVALID_ARGUMENT", "TEMPLATE_REJECTED") as caught:
                model.client.tokenize(messages=chat, tools=tools)
            assert caught.value.field.startswith("chat.messages")
        else:
            prompt = model.client.tokenize(messages=chat, tools=tools).text
            parts = [*re.findall(r"Said\w+\.", json.dumps(chat)), *["Flees."] * bool(tools)]
            assert [part for part in parts if part not in prompt] == []
