"""Tool calls and thinking blocks parse the same however their text is cut."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenwire_server.formats.base import Reasoning
from tokenwire_server.formats.registry import REASONING_FORMATS, TOOL_FORMATS

TRICKY = '{"q": "} </tool_call> \\" \\\\", "n": [1.10, 1e400, {}]}'


def cuts(text):
    """Give the text whole, one character at a time, and cut in two at every place."""
    yield [text]
    yield list(text)
    yield from ([text[:place], text[place:]] for place in range(len(text)))


def parse(name, parts):
    parser = replace(TOOL_FORMATS[name], tools=frozenset("fg")).parser("seed")
    pieces = [piece for part in parts for piece in parser.feed(part, last=False)]
    pieces += parser.feed("", last=True)
    calls = [piece for piece in pieces if not isinstance(piece, str)]
    assert [call.index for call in calls] == list(range(len(calls)))
    assert len({call.id for call in calls}) == len(calls)
    text = "".join(piece for piece in pieces if isinstance(piece, str))
    return text, [(call.name, call.arguments) for call in calls]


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
        ("llama3", 'Use {"name": "f", "parameters": {}}'),
    ],
)
def test_a_malformed_call_comes_back_as_it_was_written(name, written):
    for parts in cuts(written):
        assert parse(name, parts) == (written, [])


@pytest.mark.parametrize("cut", ['{"name": "f"', '{"name": "f}'])
def test_a_good_call_after_a_malformed_one_is_found(cut):
    bad = f"<tool_call>{cut}\n</tool_call>\n"
    assert parse("hermes", [bad + '<tool_call>{"name": "g"}</tool_call>']) == (bad, [("g", "{}")])


FRAGMENTS = [
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    '{"name":"f"}',
    *'f{}[]"\\< ;',
]


@given(st.sampled_from(list(TOOL_FORMATS)), st.lists(st.sampled_from(FRAGMENTS), max_size=14))
def test_any_text_parses_the_same_at_every_cut_and_is_kept_unless_it_is_a_call(name, fragments):
    written = "".join(fragments)
    text, calls = whole = parse(name, [written])
    assert parse(name, fragments) == parse(name, list(written)) == whole
    assert calls or text == written or "[]" in written.replace(" ", "")


@pytest.mark.parametrize(
    ("opened", "written", "expected"),
    [
        (False, "<think>\na < b\n</think>\n\n\nYes <think>", ("a < b\n", "\nYes <think>")),
        (False, "\n<think></think>Yes", ("", "Yes")),
        (True, "Hm </thin</think>\nYes</think>", ("Hm </thin", "Yes</think>")),
        (True, "Cut at </thi", ("Cut at </thi", "")),
        (False, " <thin", ("", " <thin")),
        (False, "No <think>x</think>", ("", "No <think>x</think>")),
    ],
)
def test_thinking_is_split_off_at_every_cut(opened, written, expected):
    for parts in cuts(written):
        parser = replace(REASONING_FORMATS["think"], opened=opened).parser("seed")
        pieces = [piece for part in parts for piece in parser.feed(part, last=False)]
        pieces += parser.feed("", last=True)
        reasoning = "".join(piece.text for piece in pieces if isinstance(piece, Reasoning))
        text = "".join(piece for piece in pieces if isinstance(piece, str))
        assert (reasoning, text) == expected
