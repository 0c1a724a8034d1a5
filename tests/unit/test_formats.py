"""Tool calls and thinking blocks parse the same however their text is cut."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import parsing
from tests.support.parsing import cuts, output_format, pieces_of
from tokenwire_server.core.types import ToolCall
from tokenwire_server.formats.registry import REASONING_FORMATS, TOOL_FORMATS

TRICKY = '{"q": "} </tool_call> \\" \\\\", "n": [1.10, 1e400, {}]}'


def parse(name, parts, **options):
    """Streaming the calls must not change what a caller has in the end."""
    whole = parsing.parse(output_format(name, **options), parts)
    assert parsing.parse(output_format(name, stream_from=0, **options), parts) == whole
    return whole.text, whole.calls


@pytest.mark.parametrize(
    ("name", "written", "text"),
    [
        (
            "hermes",
            'Sure <b>.<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>\n'
            '<tool_call>{"arguments":ARGS,"name":"g"}</tool_call>',
            "Sure <b>.",
        ),
        ("hermes", '<tool_call>{"name":"f"}<tool_call>{"name":"g","arguments":ARGS} Ok', "Ok"),
        (
            "smollm2",
            '<tool_call>[\n{"name": "f", "arguments": {}},\n{"name": "g", "arguments": ARGS}\n]'
            "</tool_call>",
            "",
        ),
        (
            "mistral",
            '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "x"},'
            ' {"name": "g", "arguments": ARGS}]',
            "",
        ),
        ("mistral-args", "[x][TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g[CALL_ID]a1[ARGS]ARGS", "[x]"),
        ("llama3", '\n{"name": "f", "parameters": {}}; {"name": "g", "parameters": ARGS}', ""),
        (
            "llama3",
            'Hm<|python_tag|>{"type": "function", "name": "f", "parameters": {}}'
            '<|python_tag|>{"name": "g", "parameters": ARGS}',
            "Hm",
        ),
    ],
)
def test_calls_are_found_at_every_cut(name, written, text):
    written = TRICKY.join(written.replace("[ARGS]", "\0").split("ARGS")).replace("\0", "[ARGS]")
    for parts in cuts(written):
        assert parse(name, parts) == (text, [("f", "{}"), ("g", TRICKY)])


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": }}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": 1}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "cut'),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "city": "Oslo"}</tool_call>'),
        ("hermes", '<tool_call>{"name": ["f"]}</tool_call>'),
        ("hermes", "<tool_call> f(1) </tool_call> and <tool_ca"),
        ("smollm2", '<tool_call>[{"name": "f"}, 7]</tool_call>'),
        ("mistral-args", "[TOOL_CALLS]f {}"),
        ("llama3", ' {"name": "Ada", "age": 36}'),
        ("qwen-xml", "<tool_call>\n<function=f>\n<parameter=a>\ncut\n</parameter>\n</func"),
        ("qwen-xml", "See <function=unknown>\n</function> and <function="),
        ("glm-4.7", "<tool_call>f<arg_key>a</arg_key></tool_call>"),
        ("gemma4", "<|tool_call>call:f{a:unquoted}<tool_call|>"),
        ("gemma4", "<|tool_call>call:f{a:" + "[" * 70 + "]" * 70 + "}<tool_call|>"),
        ("lfm2", "<|tool_call_start|>[f(a=1), g(a=1+1)]<|tool_call_end|>"),
        ("llama4", "[1] is a note, and [f] is not a call"),
        ("harmony", "<|channel|>commentary to=functions.f json<|message|>{"),
        ("llama3", 'Use {"name": "f", "parameters": {}}'),
    ],
)
def test_a_malformed_call_comes_back_as_it_was_written(name, written):
    for parts in cuts(written):
        assert parse(name, parts) == (written, [])


@pytest.mark.parametrize("cut", ['{"name": "f"', '{"name": "f}'])
def test_a_good_call_after_a_malformed_one_is_found(cut):
    bad = f"<tool_call>{cut}\n</tool_call>"
    assert parse("hermes", [bad + '\n<tool_call>{"name": "g"}</tool_call>']) == (bad, [("g", "{}")])


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string"}, "2", '"2"'),
        ({"type": "integer"}, " 2", "2"),
        ({"type": "integer"}, "two", '"two"'),
        ({"type": "number"}, "1.10", "1.10"),
        ({"type": "boolean"}, "True", "true"),
        ({"type": "integer"}, "9" * 80, "9" * 80),
        ({"enum": [4, "x"]}, "4.0", "4.0"),
        ({"type": "string", "pattern": "(", "items": 3}, "2", '"2"'),
        ({"type": "str"}, "2", "2"),
        ({"type": ["integer", "string"], "maximum": 100}, "90210", '"90210"'),
        ({"type": ["array", "string"], "items": {"type": "string"}}, "[1, 2]", '"[1, 2]"'),
        ({"type": ["string", "null"]}, "null", "null"),
        ({"type": "string", "nullable": True}, "None", "null"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "[1]", '"[1]"'),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"anyOf": [{"enum": ["None", "Low"]}, {"type": "null"}]}, "None", '"None"'),
        ({"type": ["string", "integer"]}, "3.10", '"3.10"'),
        ({"type": ["string", "integer"]}, "3.0", '"3.0"'),
        ({"$ref": "#/properties/a/x/0", "x": [{"type": "string"}]}, "42", '"42"'),
        ({"$ref": "#/$defs/text"}, "true", '"true"'),
        ({"$ref": "#/properties/a"}, "true", "true"),
        ({"type": "object"}, "{'k': (None, 'it\\'s \\xe9')}", '{"k": [null, "it\'s \\u00e9"]}'),
        ({}, '["a"]', '["a"]'),
        ({}, "[a] " * 30, f'"{"[a] " * 30}"'),
        ({"type": "string"}, "\n a\n</parameter> b\n", '"\\n a\\n</parameter> b\\n"'),
    ],
)
def test_the_schema_gives_a_tagged_value_its_type(schema, written, expected):
    tools = {"f": {"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}}}
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>"
    for parts in cuts(call):
        assert parse("qwen-xml", parts, tools=tools) == ("", [("f", f'{{"a": {expected}}}')])


@pytest.mark.parametrize(("kind", "expected"), [("postcode", '"90210"'), ("count", "90210")])
def test_an_earlier_argument_picks_the_branch_that_types_a_later_one(kind, expected):
    types = {"postcode": "string", "count": "integer"}
    branches = [{"properties": {"k": {"const": k}, "v": {"type": t}}} for k, t in types.items()]
    call = TOOL_FORMATS["glm-4.7"].write([{"name": "f", "arguments": {"k": kind, "v": "90210"}}])
    _, calls = parse("glm-4.7", [call], tools={"f": {"anyOf": branches}})
    assert calls == [("f", f'{{"k": "{kind}", "v": {expected}}}')]


def test_a_union_keeps_the_types_beside_it():
    schema = {"properties": {"a": {"type": "string"}}, "anyOf": [{"properties": {"a": {}}}]}
    call = "<tool_call>f<arg_key>a</arg_key><arg_value>42</arg_value></tool_call>"
    assert parse("glm-4.7", [call], tools={"f": schema}) == ("", [("f", '{"a": "42"}')])


def test_a_value_whose_closer_is_missing_does_not_swallow_what_follows():
    first = (
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n<parameter=b>\ny\n</function>\n</tool_call>"
    )
    for parts in cuts(f"{first}\n{first.replace('=f', '=g')}"):
        assert parse("qwen-xml", parts) == ("", [(name, '{"a": "x", "b": "y"}') for name in "fg"])


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_arguments_stream_as_they_are_written_and_a_cut_call_is_withdrawn(name):
    tools = {"f": {"properties": {"a": {"type": "string"}}}}
    written = TOOL_FORMATS[name].write([{"name": "f", "arguments": {"a": "x" * 50}}])
    begun = written[: written.index("x" * 50) + 40]
    pieces = pieces_of(output_format(name, tools=tools, stream_from=0), begun)
    *deltas, last = (piece for piece in pieces if isinstance(piece, ToolCall))
    assert "".join(delta.arguments for delta in deltas) == '{"a": "' + "x" * 40
    assert len(deltas) > 40
    assert last == ToolCall(0, withdrawn=True)
    assert "".join(piece for piece in pieces if isinstance(piece, str)) == begun


@given(st.sampled_from(list(TOOL_FORMATS)), st.data())
def test_any_text_parses_the_same_at_every_cut_and_is_kept_unless_it_is_a_call(name, data):
    call = TOOL_FORMATS[name].write([{"name": "f", "arguments": {"a": ["b", 1]}}])
    spans = st.tuples(*[st.integers(0, len(call))] * 2).map(lambda ends: call[slice(*ends)])
    starts = st.integers(0, len(call)).map(lambda end: call[:end])
    fragments = data.draw(st.lists(spans | starts | st.sampled_from('f{}[]"\\< ;\n'), max_size=6))
    written = "".join(fragments)
    text, calls = whole = parse(name, [written])
    assert parse(name, fragments) == parse(name, list(written)) == whole
    assert calls or text == written or "[]" in "".join(written.split())


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("", ("Hm", "", [("f", "{}")])),
        ("\n</think>\n", ("Hm", "", [("f", "{}")])),
        ("\n</think>\n\nNo", ("Hm\nCALL", "No", [])),
        (" no\nCALL", ("Hm\nCALL no", "", [("f", "{}")])),
        ("<tool_call>{</think>No", ("Hm\nCALL<tool_call>{", "No", [])),
    ],
)
def test_a_call_inside_the_thinking_parses_the_same_at_every_cut(ending, expected):
    call, (reasoning, *rest) = '<tool_call>{"name": "f"}</tool_call>', expected
    output = output_format("hermes", REASONING_FORMATS["think"])
    for parts in cuts(f"<think>Hm\nCALL{ending}".replace("CALL", call)):
        assert parsing.parse(output, parts) == (reasoning.replace("CALL", call), *rest)


HARMONY = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "opened", "written", "expected"),
    [
        ("think", False, "<think>\na < b\n</think>\n\n\nYes <think>", ("a < b", "\nYes <think>")),
        ("think", False, "\n<think></think>Yes", ("", "Yes")),
        ("think", True, "Hm </thin</think>\nYes</think>", ("Hm </thin", "Yes</think>")),
        ("think", True, "Cut at </thi", ("Cut at </thi", "")),
        ("think", False, " <thin", ("", " <thin")),
        ("think", False, "No <think>x</think>", ("", "No <think>x</think>")),
        ("gemma4", False, "<|channel>thought\nHm\n<channel|>Yes", ("Hm", "Yes")),
        ("harmony", False, f"{HARMONY}{HARMONY}<|channel|>final<|message|>Yes", ("HmHm", "Yes")),
        ("harmony", False, "<|channel|>final <|constrain|>json<|message|><", ("", "<")),
        ("harmony", False, f"{HARMONY}<|channel|>fin", ("Hm", "")),
        ("harmony", False, "<|channel|>analysis<|message|>Hm<|end|><|start|>", ("Hm", "")),
        ("command-r", True, "Hm<|END_THINKING|><|START_RESPONSE|>A<|END_RESPONSE|>", ("Hm", "A")),
    ],
)
def test_thinking_is_split_off_at_every_cut(name, opened, written, expected):
    output = output_format(thinking=replace(REASONING_FORMATS[name], in_block=opened))
    for parts in cuts(written):
        assert parsing.parse(output, parts) == (*expected, [])
