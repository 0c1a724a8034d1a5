"""A constraint does not change an answer that already satisfies it."""

import json
import random
from itertools import accumulate

import jsonschema
import pytest

from tests.support.families import END, PROMPT_OPTIONS, calls_of
from tests.support.instances import STYLES, instance, record_instance
from tests.support.real_templates import marker_tokenizers
from tests.support.reference import user
from tests.support.schemas import PLAIN_TEMPLATE, record
from tests.support.scripted import ScriptedModel
from tests.support.servers import ServerThread, refused
from tokenwire import FinishReason
from tokenwire_server.formats.arguments.plain_json import JsonArguments
from tokenwire_server.formats.output import markers
from tokenwire_server.formats.registry import REASONING_FORMATS, TOOL_FORMATS

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
ORDER = record(customer=STRING, order=INTEGER)
SIZE = {"type": "object", "properties": {"width": INTEGER, "height": INTEGER}}


class Writer:
    """A model that writes one text in its usual tokens, and ends once it is steered off it."""

    def __init__(self, model, server):
        self.model, self.client = model, server.client
        self._pieces = model.tokenizer.vocabulary.pieces
        model.runner.next_token = self._next_token

    def write(self, text, **options):
        options = options if "messages" in options else {"prompt": "JSON:"} | options
        shown = {name: options.get(name) for name in ("prompt", "messages", *PROMPT_OPTIONS)}
        self._start, self._text = len(self.client.tokenize(**shown).token_ids), text.encode()
        ids = self.model.tokenizer.encode(text)
        starts = accumulate((len(self._pieces[token]) for token in ids), initial=0)
        self._tokens = dict(zip(starts, ids, strict=False))
        return self.client.complete(**{"max_tokens": len(self._text) + 1} | options)

    def call(self, text, schema):
        """Return the arguments of the one call, and the text that the model was let write."""
        tools = [{"name": "f", "parameters": schema}]
        answer = self.write(text, messages=user("Hi"), tools=tools, tool_choice="required")
        said = b"".join(self._pieces[token] for token in answer.token_ids[:-1])
        return [json.loads(call.arguments) for call in answer.tool_calls], said.decode()

    def _next_token(self, ids):
        said = b"".join(self._pieces[token] for token in ids[self._start :])
        if said == self._text or not self._text.startswith(said):
            return END
        return self._tokens.get(len(said)) or self._pieces.index(self._text[len(said) :][:1])


@pytest.fixture(scope="module")
def writer(byte_level):
    model = ScriptedModel(byte_level, end_ids=frozenset({END}), speculation=True)
    with ServerThread(model.backend) as server:
        yield Writer(model, server)


@pytest.fixture(scope="module")
def marked(tokenizer_folder, byte_level):
    return marker_tokenizers(
        tokenizer_folder,
        byte_level,
        sorted(markers([*TOOL_FORMATS.values(), REASONING_FORMATS["think"]])),
    )


@pytest.fixture
def caller(scripted, marked):
    def start(name, markers="spelled"):
        options = {"chat_template": PLAIN_TEMPLATE, "speculation": True, "context_length": 2**14}
        return Writer(*scripted(marked(markers), {"tool_format": name}, **options))

    return start


def assert_unchanged(writer, text, schema):
    answer = writer.write(text, json_schema=schema)
    assert (answer.text, answer.finish_reason) == (text, FinishReason.FINISH_REASON_EOS), schema


@pytest.mark.parametrize("seed", range(40))
def test_a_valid_instance_comes_through_in_every_style(writer, seed):
    schema, value = (instance, record_instance)[seed % 2](random.Random(seed))
    jsonschema.validate(value, schema)
    for style in STYLES.values():
        assert_unchanged(writer, style(value), schema)


def restyled(name, arguments, style):
    """Write a call as its format has it, but with another style for all that is JSON in it."""
    syntax = TOOL_FORMATS[name]
    text = syntax.write([{"name": "f", "arguments": arguments}])
    if name == "gemma4":
        return text
    values = [arguments] if isinstance(syntax.arguments, JsonArguments) else arguments.values()
    if syntax.is_json:
        values = [json.loads(text[text.index("{") : text.rindex("}") + 1])]
    start = 0
    for value in (each for each in values if each and isinstance(each, dict | list)):
        before, _, after = text[start:].partition(STYLES["spaced"](value))
        written = text[:start] + before + style(value)
        text, start = written + after, len(written)
    return text


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_valid_call_comes_through_in_every_format(caller, name):
    generator = random.Random(name)
    model = caller(name, generator.choice(["spelled", "added", "special"]))
    is_json = isinstance(TOOL_FORMATS[name].arguments, JsonArguments)
    for style in [*STYLES.values(), *([] if is_json else [repr, ascii])]:
        schema, arguments = record_instance(generator, depth=1)
        jsonschema.validate(arguments, schema)
        text = restyled(name, arguments, style)
        assert model.call(text, schema) == ([arguments], text), schema


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (ORDER, '{"customer": "Maria Lopez", "order": 5179}'),
        (ORDER, ' {\r\n    "customer": "Maria Lopez",\r\n    "order": 5179\r\n}\n'),
        (SIZE, '{"height": 2, "width": 3}'),
        (SIZE | {"required": ["width"]}, '{"height": 2, "width": 3}'),
        (SIZE | {"additionalProperties": True}, '{"depth": 1, "height": 2, "unit": "m"}'),
        (STRING, '"Jos\\u00e9 \\/ \\u0041 \\uD83E\\uDDA9"'),
        (INTEGER | {"maximum": 2**63 - 1}, "1234567890123456789"),
        (INTEGER | {"minimum": 1}, "40.00"),
        ({"type": "number", "minimum": 0, "maximum": 1}, "2.5E-05"),
        ({"type": "number", "multipleOf": 0.01}, "19.9"),
        (STRING | {"format": "uuid4"}, '"9B1DEB4D-3B7D-4BAD-BBDD-2B0D7B3DCB6D"'),
        ({"const": "\x1b"}, '"\\u001B"'),
        ({"enum": [2**70, 2**70 + 1]}, str(2**70 + 1)),
        (STRING | {"pattern": r"^[\p{L}\s]+$"}, '"Zo\\u00eb\\nNg"'),
        (STRING | {"pattern": "(?ix) ^ ab \\n c # ends (here\n $"}, '"AB\\nc"'),
        (
            STRING | {"pattern": r"^$|(^(?:\S+\s+){0,99}\S+$)", "maxLength": 1000},
            '"This is an example of a summary"',
        ),
    ],
)
def test_what_a_model_may_write(writer, schema, text):
    assert_unchanged(writer, text, schema)


def test_an_object_with_very_many_optional_keys_takes_them_in_any_order(writer):
    keys = [f"k{n}" for n in range(200)]
    schema = {"type": "object", "properties": dict.fromkeys(keys, INTEGER)}
    assert_unchanged(writer, json.dumps(dict.fromkeys(keys[::-13], 1)), schema)


@pytest.mark.parametrize(
    ("schema", "text", "allowed"),
    [
        (SIZE, '{"width": 3, "depth": 1}', '{"width": 3, "'),
        (SIZE, '{"width": 3, "width": 4}', '{"width": 3, "'),
        (ORDER, '{"order": 1, "customer": ""}', '{"'),
        (ORDER, "{" + " " * 9 + '"customer": "", "order": 1}', "{"),
        (ORDER, "{\n" + " " * 65 + '"customer": "", "order": 1}', "{"),
        (ORDER, '{\n\n\n"customer": "", "order": 1}', "{"),
    ],
    ids=["unlisted key", "repeated key", "required order", "spaces", "indentation", "lines"],
)
def test_what_it_may_not(writer, schema, text, allowed):
    written = writer.write(text, json_schema=schema).text
    assert written.startswith(allowed)
    assert written != text


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4", "lfm2"])
@pytest.mark.parametrize("schema", [SIZE, {"type": "object", "properties": {}}])
def test_a_forced_call_has_only_listed_keys(caller, name, schema):
    model, syntax = caller(name), TOOL_FORMATS[name]
    text = syntax.write([{"name": "f", "arguments": {"invented": 1}}])
    assert "invented" not in model.call(text, schema)[1]
    assert model.call(text, schema | {"additionalProperties": True})[0] == [{"invented": 1}]


def test_an_escaped_key_cannot_evade_its_schema(writer):
    schema = {"type": "object", "properties": {"a": INTEGER}, "additionalProperties": True}
    for text in ('{"a":1,"\\u0061":"x"}', '{"\\u0061":"x","a":1}'):
        with refused("FAILED_PRECONDITION", "SCHEMA_VIOLATED", "constraint.json_schema"):
            writer.write(text, json_schema=schema)


@pytest.mark.parametrize("name", ["qwen-xml", "deepseek-v4", "gemma4"])
def test_no_branch_of_a_large_union_is_lost(caller, name):
    model, syntax = caller(name), TOOL_FORMATS[name]
    schema = record(v={"anyOf": [*({"const": f"v{n}"} for n in range(300)), {"const": "12"}]})
    for value in ("v299", "12"):
        text = syntax.write([{"name": "f", "arguments": {"v": value}}])
        assert model.call(text, schema) == ([{"v": value}], text)
        tools = [{"name": "f", "parameters": schema}]
        unenforced = model.write(text, messages=user("Hi"), tools=tools)
        assert calls_of(unenforced) == [("f", json.dumps({"v": value}))]


def test_a_null_in_a_tag_is_not_taken_for_the_start_of_a_long_string(caller):
    schema = record(a={"type": ["string", "null"], "minLength": 30}, b=INTEGER)
    text = TOOL_FORMATS["qwen-xml"].write([{"name": "f", "arguments": {"a": None, "b": 1}}])
    assert caller("qwen-xml").call(text, schema)[0] == [{"a": None, "b": 1}]


@pytest.mark.parametrize("markers", ["spelled", "added", "special"])
@pytest.mark.parametrize("name", ["glm-4.7", "deepseek-v4", "gemma4", "kimi-k3"])
def test_a_bounded_value_may_stand_before_a_marker(caller, name, markers):
    rate = {"type": "number", "minimum": 1e-8, "maximum": 1}
    schema = record(note=STRING | {"maxLength": 500}, rate=rate)
    arguments = {"note": "Paris is <b>nice</b>", "rate": 1e-05}
    text = TOOL_FORMATS[name].write([{"name": "f", "arguments": arguments}]).replace("-05", "-5")
    assert caller(name, markers).call(text, schema) == ([arguments], text)


HERMES = '<tool_call>\n{"name": "f", "arguments": {"a": "x"}}\n</tool_call>'
LLAMA = '{"name": "f", "parameters": {"a": "x"}}'
XML = "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize("markers", ["spelled", "special"])
@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("hermes", f"{HERMES}\n", ["x"]),
        ("hermes", HERMES + HERMES.replace("arguments", "parameters"), ["x", "x"]),
        ("qwen-xml", f"{XML}\n\n{XML}\n", ["x", "x"]),
        ("qwen-xml", XML.replace("x\n", "x\n</parameter>\ny\n"), ["x\n</parameter>\ny"]),
        ("llama3", f"{LLAMA}; {LLAMA}", ["x", "x"]),
        ("llama3", '<|python_tag|>{"type": "function", ' + LLAMA[1:], ["x"]),
        ("mistral-args", '[TOOL_CALLS]f[CALL_ID]a1[ARGS] {"a": "x"}', ["x"]),
        ("harmony", ' to=functions.f<|channel|>commentary json<|message|>{"a": "x"}', ["x"]),
    ],
)
def test_the_grammar_takes_each_form_that_models_give_a_call(caller, name, markers, text, values):
    expected = [{"a": value} for value in values]
    assert caller(name, markers).call(text, record(a=STRING)) == (expected, text)


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("llama3", '{"name": "Bob"}', 0),
        ("llama3", '{"type": "cat"}', 0),
        ("qwen-xml", XML.removeprefix("<tool_call>\n"), 1),
    ],
)
def test_a_strict_tool_does_not_change_what_is_a_call(caller, name, text, calls):
    tools = [{"name": "f", "parameters": record(a=STRING), "strict": True}]
    answer = caller(name).write(text, messages=user("Hi"), tools=tools)
    assert (answer.text, calls_of(answer)) == ("" if calls else text, [("f", '{"a": "x"}')] * calls)


@pytest.mark.parametrize("markers", ["spelled", "added", "special"])
@pytest.mark.parametrize("gap", ["", "\n", "\n\n"])
def test_any_gap_may_follow_the_thinking(scripted, marked, markers, gap):
    formats = {"tool_format": "hermes", "reasoning_format": "think"}
    model = Writer(*scripted(marked(markers), formats, chat_template=PLAIN_TEMPLATE))
    text = f"{gap}<think>Hm</think>{gap}{HERMES}"
    assert model.call(text, record(a=STRING)) == ([{"a": "x"}], text)
    tools = [{"name": "f", "parameters": record(a=STRING), "strict": True}]
    assert calls_of(model.write(text, messages=user("Hi"), tools=tools)) == [("f", '{"a": "x"}')]
    answer = model.write(f"<think>Hm</think>{gap}7", messages=user("Hi"), json_schema=INTEGER)
    assert (answer.reasoning, answer.text) == ("Hm", "7")


@pytest.mark.parametrize("style", ["compact", "spaced", "indented"])
def test_the_text_between_two_values_takes_one_step_in_any_style(scripted, style):
    model, server = scripted(speculation=True)
    value = dict.fromkeys(["first_flag", "second_flag", "third_flag", "the_fourth_flag"], True)
    schema = record(**{key: {"type": "boolean"} for key in value})
    assert_unchanged(Writer(model, server), STYLES[style](value), schema)
    # One step may go to finding the style, and one to the end.
    assert len(model.runner.batches) <= 1 + len(value) + 2
