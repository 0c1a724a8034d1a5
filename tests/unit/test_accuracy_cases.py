"""The cases of the accuracy benchmark are sound, and its grader accepts only the right value."""

import json

import jinja2
import pytest
from jsonschema import Draft202012Validator

from benchmarks.accuracy.cases import Case, load_cases
from benchmarks.accuracy.run import TOOLS_TEMPLATE
from tools.artifacts import hub_tokenizer

CASES = load_cases()


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def message_with(case, value, **style):
    if "tools" not in case.request:
        return {"content": json.dumps(value, **style)}
    return {"tool_calls": [call(case.expected[0]["name"], json.dumps(value, **style))]}


def schema_and_value(case):
    if "tools" not in case.request:
        return case.request["response_format"]["json_schema"]["schema"], case.expected
    (right,) = case.expected
    schemas = {t["function"]["name"]: t["function"]["parameters"] for t in case.request["tools"]}
    return schemas[right["name"]], right["arguments"]


def wrong_values(value):
    """Yield each value that differs in one place: a changed leaf, or a part more or less."""
    if isinstance(value, dict):
        yield value | {"other": 1}
        for key, part in value.items():
            yield {other: value[other] for other in value if other != key}
            yield from (value | {key: wrong} for wrong in wrong_values(part))
    elif isinstance(value, list):
        yield from (value[1:], [*value, value[0]])
        for index, part in enumerate(value):
            yield from ([*value[:index], w, *value[index + 1 :]] for w in wrong_values(part))
    elif isinstance(value, bool):
        yield from (not value, int(value))
    elif isinstance(value, str):
        yield from (f"{value} ", None)
    else:
        yield from (value + 1, str(value), bool(value))


def test_there_are_200_different_questions():
    questions = {case.request["messages"][0]["content"] for case in CASES}
    assert len(questions) == len({case.name for case in CASES}) == len(CASES) >= 200


def test_each_right_value_satisfies_its_schema_and_has_only_listed_keys():
    for case in CASES:
        schema, value = schema_and_value(case)
        closed = schema | {"additionalProperties": False}
        validator = Draft202012Validator(closed, format_checker=Draft202012Validator.FORMAT_CHECKER)
        assert [error.message for error in validator.iter_errors(value)] == [], case.name


@pytest.mark.parametrize("style", [{"ensure_ascii": False}, {"indent": 2, "sort_keys": True}])
def test_the_right_value_is_accepted_however_it_is_written(style):
    for case in CASES:
        assert case.accepts(message_with(case, schema_and_value(case)[1], **style)), case.name


def test_a_value_that_differs_in_one_place_is_rejected():
    for case in CASES:
        for wrong in wrong_values(schema_and_value(case)[1]):
            assert not case.accepts(message_with(case, wrong)), (case.name, wrong)


@pytest.mark.parametrize(
    ("content", "right"),
    [('{"n": 40.0}', True), ('{"n": 4e1}', True), ('{"n": 40', False), ("", False), (None, False)],
)
def test_an_extraction_is_graded_by_its_parsed_value(content, right):
    assert Case("", "", {}, {"n": 40}).accepts({"content": content}) is right


@pytest.mark.parametrize(
    ("message", "right"),
    [
        ({"content": "Here it is.", "tool_calls": [call("f", '{"n": 1}')]}, True),
        ({"tool_calls": [call("g", '{"n": 1}')]}, False),
        ({"tool_calls": [call("f", '{"n": 1}')] * 2}, False),
        ({"tool_calls": [call("f", '{"n": 1')]}, False),
        ({"content": '[{"name": "f", "arguments": {"n": 1}}]', "tool_calls": None}, False),
    ],
)
def test_only_one_whole_call_of_the_right_tool_is_accepted(message, right):
    case = Case("", "", {"tools": []}, [{"name": "f", "arguments": {"n": 1}}])
    assert case.accepts(message) is right


def test_without_tools_the_template_for_llama_server_is_the_models_own():
    own = json.loads((hub_tokenizer() / "tokenizer_config.json").read_text())["chat_template"]
    chat = {"messages": CASES[0].request["messages"], "add_generation_prompt": True}
    ours = jinja2.Template(TOOLS_TEMPLATE.read_text(encoding="utf-8"))
    assert ours.render(chat) == jinja2.Template(own).render(chat)
