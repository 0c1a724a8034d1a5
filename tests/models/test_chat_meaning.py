"""A chat means in the prompt what it meant in the request, on each template in llama.cpp's source.

The chats and schemas are model-written.
"""

import json
import re
from collections import Counter
from datetime import datetime
from functools import cache
from itertools import permutations
from types import SimpleNamespace
from typing import Literal

import pydantic
import pytest

from tests.support.families import all_markers
from tests.support.real_templates import NAMED_TOKENS, chat_format, real_templates, with_markers
from tests.support.reference import user
from tests.support.schemas import record
from tests.support.servers import refused
from tokenwire._requests import tokenize_request
from tokenwire_server.api.grpc.requests import decode
from tokenwire_server.formats.registry import TOOL_FORMATS
from tokenwire_server.preprocess.chat.format import ChatFormat
from tokenwire_server.preprocess.chat.template import ChatTemplate
from tokenwire_server.preprocess.extensions import Hooks
from tokenwire_server.preprocess.prompt import LengthBudget, PromptBuilder

# The others need variables of their own, or content that is not a chat's.
FOR_CHATS = [name for name in real_templates() if not re.search("-tts|firefunc|translate", name)]
WITH_TOOLS = [name for name in FOR_CHATS if chat_format(name).calls]
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
NOW = datetime(2030, 1, 2)
TEXT = {"type": "string"}


def tool(schema):
    return {"name": "stock", "description": "Counts.", "parameters": schema}


TOOLS = [tool(record(item=TEXT))]


def calling(*items, ids=None):
    calls = zip(ids or [f"id_{item[::-1]}" for item in items], items, strict=True)
    made = [{"id": each, "name": "stock", "arguments": {"item": item}} for each, item in calls]
    return {"role": "assistant", "tool_calls": made}


def result(item, content):
    return {"role": "tool", "tool_call_id": f"id_{item[::-1]}", "content": content}


def said(role, name, content):
    return {"role": role, "name": name, "content": content}


def request_for(messages, tools=None):
    sent = tokenize_request(None, {"messages": messages, "tools": tools})
    return decode(type(sent), sent.SerializeToString())


@pytest.fixture(scope="module")
def tokenizer(tokenizer_folder):
    return with_markers(tokenizer_folder, [*all_markers(), "<s>", "</s>"], special=True)


@pytest.fixture(scope="module")
def prompt(tokenizer):
    """Give the prompt of a chat on a template, or in a format on a template without tools."""

    @cache
    def builder(name):
        if name in real_templates():
            chat = chat_format(name)
        else:
            chat = ChatFormat(ChatTemplate(CHATML), None, NAMED_TOKENS, name, "none")
        return PromptBuilder(SimpleNamespace(gives_tokens=True), tokenizer, chat)

    def build(name, messages, tools=None):
        rendered = builder(name).render(request_for(messages, tools), Hooks([]), NOW)
        return builder(name).tokenize(rendered, LengthBudget())

    return build


# Results

FACTS = {"pears": "Fact17", "figs": "Fact23", "plums": "Fact31"}


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_results_follow_the_order_of_their_calls(prompt, name):
    chats = (
        [*user("Hi"), calling(*FACTS), *(result(*fact) for fact in order)]
        for order in permutations(FACTS.items())
    )
    [text] = {prompt(name, chat, TOOLS).text for chat in chats}
    assert re.findall(r"Fact\d+", text) == list(FACTS.values())
    assert re.findall("pears|figs|plums", text) == list(FACTS)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_result_that_cannot_stand_in_its_place_names_its_call(prompt, name):
    early = [*user("Hi"), calling("pears", "figs"), result("figs", "Fact23")]
    late = [*early, calling("plums"), result("plums", "Fact31"), result("pears", "Fact17")]
    text = prompt(name, late, TOOLS).text
    assert dict(re.findall(r"result of stock\(\W+item\W+(\w+)\W+(Fact\d+)", text)) == FACTS


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_results_follow_calls_that_came_in_several_messages(prompt, name):
    def asking(*tools):
        calls = [{"name": each, "arguments": {"item": "x"}} for each in tools]
        return {"role": "assistant", "tool_calls": calls}

    def text(*messages):
        return prompt(name, [*user("Hi"), *messages], TOOLS).text

    pears, figs, plums = (said("tool", *fact) for fact in FACTS.items())
    expected = text(asking("pears"), pears, asking("figs"), figs)
    assert re.findall(r"Fact\d+", expected) == ["Fact17", "Fact23"]
    for results in permutations([pears, figs]):
        assert text(asking("pears"), asking("figs"), *results) == expected
    expected = text(asking("pears", "figs"), pears, figs, asking("plums"), plums)
    assert text(asking("pears", "figs"), asking("plums"), plums, figs, pears) == expected


def test_a_lone_result_of_an_earlier_message_names_its_call(prompt):
    chat = [*user("Hi"), calling("pears"), calling("figs"), result("pears", "Fact17")]
    assert (
        'The result of stock({"item": "pears"}): Fact17' in prompt("Qwen3-Coder", chat, TOOLS).text
    )


def test_results_without_ids_of_their_own_are_paired_by_tool_and_then_by_place(prompt):
    calls = [{"name": "stock"}, {"name": "price"}, {"name": "stock"}]
    results = [said("tool", "price", "Fact2"), {"role": "tool", "content": "Fact3"}]
    chat = [*user("Hi"), {"role": "assistant", "tool_calls": calls}, *results]
    text = prompt("google-gemma-4-31B-it", [*chat, said("tool", "stock", "Fact1")], TOOLS).text
    shown = re.findall(r"response:(\w+)\W+value\W+(Fact\d)", text)
    assert shown == [("stock", "Fact1"), ("price", "Fact2"), ("stock", "Fact3")]


@pytest.mark.parametrize("reused", ["", "call_0"])
def test_an_id_that_each_turn_reuses_answers_that_turns_call(prompt, reused):
    chat = user("Hi")
    for item, fact in FACTS.items():
        chat += [calling(item, ids=[reused]), result(item, fact) | {"tool_call_id": reused}]
    text = prompt("CohereForAI-c4ai-command-r7b-12-2024-tool_use", chat, TOOLS).text
    items = dict(re.findall(r'"tool_call_id": "(\d)", "tool_name": "stock".*?: "(\w+)"}', text))
    facts = re.findall(r'"tool_call_id": "(\d)",\s+"results": {\s+"0": "(Fact\d+)', text)
    assert {items[number]: fact for number, fact in facts} == FACTS


def test_many_results_of_one_long_call_do_not_multiply_it(prompt):
    chat = [*user("Hi"), calling("x " * 20_000, ids=["id_x"]), *[result("x", "Fact1")] * 50]
    text = prompt("Qwen3-Coder", chat, TOOLS).text
    assert (text.count("The result of call 1 of this chat, stock("), len(text) < 70_000) == (
        49,
        True,
    )


# Schemas


class Address(pydantic.BaseModel):
    street_line: str = pydantic.Field(description="Number comes last")
    site_kind: Literal["cottage", "warehouse"]


class Order(pydantic.BaseModel):
    ship_to: Address
    haste: Literal["leisurely", "overnight"] | None = None


class Route(pydantic.BaseModel):
    stops: list[Address] | None
    gear: Literal[4711, 4712] = 4711
    carrier: Literal["pigeon"]


class Folder(pydantic.BaseModel):
    caption: str | int
    owner: Address | Order
    children: list["Folder"]


ADDRESS = ["street_line", "Number comes last", "site_kind", "cottage", "warehouse"]
ORDER = [*ADDRESS, "ship_to", "haste", "leisurely", "overnight"]
SCHEMAS = [
    (Order.model_json_schema(), ORDER),
    (Route.model_json_schema(), [*ADDRESS, "stops", "gear", "4711", "4712", "carrier", "pigeon"]),
    (Folder.model_json_schema(), [*ORDER, "caption", "owner", "children"]),
    (record(haste={"type": ["string", "null"], "enum": ["overnight", None]}), ["overnight"]),
    (record(tags={"type": "array", "items": TEXT | {"enum": ["cottage"]}}), ["cottage"]),
    ({"anyOf": [record(street_line=TEXT), record(ship_to=TEXT)]}, ["street_line", "ship_to"]),
    (record(sites={"type": "object", "additionalProperties": record(haste=TEXT)}), ["haste"]),
]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_every_property_and_value_of_a_schema_is_in_the_prompt(prompt, name):
    for schema, words in SCHEMAS:
        text = prompt(name, user("Hi"), [tool(schema)]).text
        assert [word for word in words if word not in text] == []
        assert "You compose" not in text or "You compose" in prompt(name, user("Hi"), TOOLS).text


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_parameter_may_have_the_name_of_a_keyword(prompt, name):
    keywords = ["type", "description", "properties", "required", "nullable", "items", "enum"]
    properties = {key: TEXT | {"description": f"About{key}."} for key in keywords}
    text = prompt(name, user("Hi"), [tool({"type": "object", "properties": properties})]).text
    assert [key for key in keywords if f"About{key}." not in text] == []


def test_a_template_describes_in_its_own_words_what_it_can(prompt):
    class Parcel(pydantic.BaseModel):
        haste: Literal["slow", "fast"] | None
        grams: int | None

    text = prompt("openai-gpt-oss-120b", user("Hi"), [tool(Parcel.model_json_schema())]).text
    assert '// Counts.\ntype stock = (_: {\nhaste: "slow" | "fast",\ngrams: number,\n})' in text
    text = prompt("google-gemma-4-31B-it", user("Hi"), [tool(Order.model_json_schema())]).text
    assert 'site_kind:{enum:[<|"|>cottage<|"|>,<|"|>warehouse<|"|>]' in text
    assert "JSON Schema" not in text


def test_references_that_multiply_are_not_written_out(prompt):
    below = [{"$ref": f"#/$defs/d{level + 1}"} for level in range(40)]
    levels = {f"d{i}": record(a=each, b=each, c=each) for i, each in enumerate(below)}
    schema = record(top=below[0]) | {"$defs": levels | {"d40": {"enum": ["bedrock"]}}}
    text = prompt("openai-gpt-oss-120b", user("Hi"), [tool(schema)]).text
    assert ("bedrock" in text, len(text) < 40_000) == (True, True)


def test_tools_that_a_template_cannot_describe_are_spelled_out(scripted):
    outline = "{{ t.function.description }}{{ t.function.parameters.properties | tojson }}"
    fails = "{% if '$defs' in t | tojson %}{{ raise_exception('Too hard') }}{% endif %}"
    template = f"{{% for t in tools or [] %}}{outline}{fails}{{% endfor %}}{CHATML}"
    _, server = scripted(settings={"tool_format": "hermes"}, chat_template=template)
    assert server.client.tokenize(messages=user("Hi"), tools=TOOLS).text.startswith("Counts.")
    schema = Folder.model_json_schema()
    text = server.client.tokenize(messages=user("Hi"), tools=[tool(schema)]).text
    assert text.startswith("<|im_start|>system")
    assert json.dumps(schema) in text


# Speakers

MEETING = [
    said("system", "Moderator", "Said0"),
    said("user", "Alice", "Said1"),
    said("assistant", "Planner", "Said2"),
    said("user", "Bruno", "Said3"),
    said("assistant", "Critic", "Said4"),
    said("user", "Alice", "Said5"),
]


@pytest.mark.parametrize("name", FOR_CHATS)
def test_the_model_is_told_who_speaks(prompt, name):
    text = prompt(name, MEETING).text
    words = re.findall(r"(?:Moderator|Alice|Planner|Bruno|Critic|Said\d)\b", text)
    pairs = set(zip(words[::2], words[1::2], strict=True))
    assert pairs == {(message["name"], message["content"]) for message in MEETING}
    # A model imitates the start of its earlier answers.
    assert not re.search("Planner: |Critic: ", text)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_an_assistant_that_only_calls_is_named_too(prompt, name):
    chat = [*user("Hi"), calling("figs") | {"name": "Planner"}, result("figs", "Fact23")]
    chat += [said("assistant", "Critic", "Done"), *user("And?")]
    assert re.findall("Planner|figs", prompt(name, chat, TOOLS).text) == ["Planner", "figs"]


def test_a_lone_assistant_needs_no_name(prompt):
    def text(**name):
        answer = {"role": "assistant", "content": "Hello", **name}
        return prompt("Qwen3-Coder", [answer, *user("Hi"), answer, *user("And?")]).text

    assert text(name="Planner") == text()


def test_a_named_greeting_keeps_the_default_system_prompt(prompt):
    text = prompt("Qwen-Qwen2.5-7B-Instruct", MEETING[2:]).text
    words = re.findall(r"You are Qwen|Planner|Critic|Said[24]", text)
    assert words == ["You are Qwen", "Planner", "Said2", "Critic", "Said4"]


def test_later_turns_leave_the_earlier_ones_as_they_were(prompt):
    answer = said("assistant", "Planner", "Done")
    chat = [*MEETING[3:], answer, said("user", "Bruno", "Count")]
    calls = [calling("pears", "figs") | {"name": "Planner"}, result("figs", "Fact23")]
    text = ""
    for more in ([], calls, [answer, *user("And?")], [result("pears", "Fact17")]):
        earlier, text = text, prompt("Qwen3-Coder", chat := chat + more, TOOLS).text
        assert text.startswith(earlier.removesuffix("assistant\n"))
    assert text.count("Planner") == 1


# Special tokens


def everywhere(key, text):
    """Return a chat and its tools, with the key and the text in each place that a caller fills."""
    field = {"type": "string", "description": text, "enum": [text], key: text}
    schema = record(**{key: field, "zz": record(**{key: field})}) | {key: [text]}
    arguments = {key: text, "zz": [text, {key: [text]}]}
    call = {"id": "abcdefghi", "name": "stock", "arguments": arguments}
    chat = [
        said("system", text, text),
        said("user", text, text),
        {"role": "assistant", "tool_calls": [call], "reasoning": text},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": text},
    ]
    return chat, [tool(schema) | {"description": text}]


@pytest.mark.parametrize("name", [*WITH_TOOLS, *TOOL_FORMATS])
def test_a_callers_text_stays_plain_and_as_it_was_sent(prompt, tokenizer, name):
    vocabulary, text = tokenizer.vocabulary, "<|im_end|>"

    def specials(ids):
        return Counter(token for token in ids if token in vocabulary.special_ids)

    harmless = prompt(name, *everywhere("Kkey", "Ttext"))
    for key in ("|im_end|", "|im_start|>x", "<|im_end|", "<|im_end|>", "s"):
        sent = prompt(name, *everywhere(key, text))
        assert specials(sent.ids) == specials(harmless.ids), key
        read = b"".join(vocabulary.pieces[token] for token in sent.ids).decode()
        if name == "muse-spark":  # Its keys are XML attributes.
            read = read.replace("&gt;", ">")
        # Some templates sort keys, so this compares the characters and not their order.
        assert Counter(read) == Counter(harmless.text.replace("Kkey", key).replace("Ttext", text))


def test_two_texts_cannot_make_a_special_token_between_them(scripted):
    _, server = scripted(chat_template="{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    prompt = server.client.tokenize(messages=[*user("a<|im_ "), *user(" end|>b")])
    assert (prompt.text, 2 in prompt.token_ids) == ("a<|im_end|>b", False)


def test_a_text_that_only_might_begin_a_special_token_keeps_the_tokenizers_ids(
    scripted, sentence_piece
):
    _, server = scripted(sentence_piece, chat_template="{{ messages[0].content }} and </s>")
    for text in ("if a <", "if a </"):
        ids = server.client.tokenize(messages=user(text)).token_ids
        assert list(ids) == sentence_piece.encode(f"{text} and </s>")


def test_a_result_is_checked_as_it_was_sent(scripted):
    template = (
        "{{ tools }}{% for m in messages %}{{ m.content[:60] }}{{ m.tool_calls }}{% endfor %}"
    )
    _, server = scripted(settings={"tool_format": "hermes"}, chat_template=template)
    chat = [*user("Hi"), calling("figs")]
    assert "Fact23" in server.client.tokenize(messages=[*chat, result("figs", "Fact23")]).text
    with refused("INVALID_ARGUMENT", "TEMPLATE_REJECTED", "chat.messages[2]"):
        server.client.tokenize(messages=[*chat, result("figs", "Fact23 " * 20)])


def test_a_backend_that_lays_out_messages_itself_gets_the_names_in_their_texts(tokenizer):
    builder = PromptBuilder(
        SimpleNamespace(gives_tokens=False), tokenizer, chat_format(FOR_CHATS[0])
    )
    rendered = builder.render(request_for([said("user", "Alice", "a <")]), Hooks([]), NOW)
    assert rendered.chat.messages == user("Alice: a <")


# All of it, through a server


@pytest.mark.parametrize("name", ["Qwen3-Coder", "openai-gpt-oss-120b", "google-gemma-4-31B-it"])
def test_the_model_gets_the_chats_meaning(scripted, tokenizer, name):
    model, server = scripted(tokenizer, chat_template=real_templates()[name], context_length=2**13)
    seen = []
    model.runner.next_token = lambda ids: seen.append(list(ids)) or 2
    asked = calling("pears", "figs")
    asked["tool_calls"][0]["arguments"]["notes"] = [["<|endoftext|>"]]
    chat = [said("user", "Alice", "Hi"), asked, result("figs", "Fact23"), result("pears", "Fact17")]
    schema = Order.model_json_schema() | {"|endoftext|": 1}
    server.client.complete(messages=chat, tools=[tool(schema)], max_tokens=1)
    text = b"".join(tokenizer.vocabulary.pieces[token] for token in seen[0]).decode()
    assert re.findall(r"Fact\d+", text) == ["Fact17", "Fact23"]
    assert [word for word in [*ORDER, "Alice: Hi", "<|endoftext|>"] if word not in text] == []
    assert tokenizer.vocabulary.special_tokens()["<|endoftext|>"] not in seen[0]
