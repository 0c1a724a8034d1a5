"""Constrained answers on real engines, judged by `jsonschema` and `re`."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.support import extraction
from tests.support.reference import user
from tests.support.schemas import SCHEMAS, SMALL, WORD, record
from tests.support.servers import refused, text_of
from tokenwire import Completion, FinishReason

EOS = FinishReason.FINISH_REASON_EOS
HOT = {"temperature": 1.2, "seed": 1, "max_tokens": 80}
TOOLS = [
    {"name": "weather", "parameters": record(city=WORD, days=SMALL)},
    {"name": "weather_now"},
]


@pytest.fixture(scope="module")
def hot(reference):
    """Give options under which even a model with random weights spends no tokens on layout."""
    spaces = (id_ for id_ in range(len(reference.tokenizer)) if reference.text([id_]).isspace())
    return HOT | {"logit_bias": dict.fromkeys(spaces, -100)}


def test_every_answer_that_ends_validates(client, hot):
    def answer(schema):
        return client.complete("JSON: ", json_schema=schema, n=2, **hot).choices

    assert len(SCHEMAS) >= 30
    with ThreadPoolExecutor(4) as pool:
        answers = dict(zip(SCHEMAS, pool.map(answer, SCHEMAS.values()), strict=True))
    ended = [(name, c.text) for name in answers for c in answers[name] if c.finish_reason == EOS]
    for name, text in ended:
        jsonschema.validate(
            json.loads(text), SCHEMAS[name], format_checker=jsonschema.FormatChecker()
        )
    assert len({name for name, _ in ended}) >= 30


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{2}/[a-cé]{1,3}\n"}, "[0-9]{2}/[a-cé]{1,3}\n"),
        ({"choices": ["a.b", "a.b/c", "🦩 (x)", "\n"]}, r"a\.b|a\.b/c|🦩 \(x\)|\n"),
        ({"lark_grammar": 'start: N ("+" N){1,2} "."\nN: /[0-9]/'}, r"\d(\+\d){1,2}\."),
    ],
    ids=["regex", "choices", "lark"],
)
def test_the_other_kinds(client, constraint, pattern):
    for choice in client.complete("Say: ", n=4, **constraint, **HOT).choices:
        assert choice.finish_reason == EOS
        assert re.fullmatch(pattern, choice.text)


def test_a_tiny_model_writes_no_endless_space_and_ends_when_the_value_closes(tiny_server):
    client = tiny_server.client
    spaces = dict.fromkeys(client.tokenize("  \n\n \t", add_bos=False).token_ids, 100)
    options = HOT | {"logit_bias": spaces, "max_tokens": 100}
    answer = client.complete("a", json_schema={"const": "größe"}, **options)
    assert (answer.finish_reason, answer.parsed) == (EOS, "größe")


def test_a_constraint_leaves_a_fitting_answer_as_it_was(client, reference):
    prompt = "Once upon a time"
    answer = client.complete(prompt, regex="(?s:.)*", temperature=0, max_tokens=6, stop="\ufffd")
    if "\ufffd" in reference.text(reference.greedy(reference.ids(prompt), 6)):
        pytest.skip("this model's answer is not valid UTF-8")
    reference.assert_greedy(prompt, answer.token_ids, 6)


def test_an_extraction_gets_its_numbers_right(server, pytestconfig):
    if pytestconfig.option.tiny:
        pytest.skip("a model with random weights extracts nothing")
    assert extraction.over_grpc_and_http(server.client, server) == extraction.RIGHT * 2


def test_a_constrained_answer_resumes_at_any_token(client, backend, hot):
    options = {"json_schema": record(name=WORD, legs=SMALL), **hot}
    whole = client.complete("JSON: ", **options)
    token = whole.choices[0].start.resume_token
    assert bool(token) == (backend != "vllm")
    exact = "exact_resume" in client.get_model().capabilities
    for cut in range(1, len(whole.token_ids), 2) if token else ():
        held = {"resume_token": token, "token_ids": whole.token_ids[:cut]}
        ids = held["token_ids"] + client.complete("JSON: ", resume=held, **options).token_ids
        jsonschema.validate(json.loads(client.detokenize(ids)), options["json_schema"])
        assert ids == whole.token_ids or not exact


@pytest.mark.parametrize("tool_choice", ["required", "weather", "weather_now"])
def test_an_enforced_call_matches_its_tool(client, reference, hot, tool_choice):
    # The bias favours the end of the list, so that a tiny model does not go on calling tools.
    bias = dict.fromkeys(client.tokenize("]", add_bos=False).token_ids, 20)
    bias |= {id_: -100 for text, id_ in reference.tokenizer.vocab.items() if "}," in text}
    options = {
        "tools": TOOLS,
        "tool_choice": tool_choice,
        **hot,
        "logit_bias": bias | hot["logit_bias"],
    }
    chunks = list(client.generate(messages=user("Rain in Oslo?"), **options))
    answer = Completion.join(chunks)
    assert (answer.finish_reason, text_of(chunks)) == (FinishReason.FINISH_REASON_TOOL_CALLS, "")
    assert answer.tool_calls
    for call in answer.tool_calls:
        assert tool_choice in ("required", call.name)
        schema = TOOLS[0]["parameters"] if call.name == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call.arguments), schema)


def test_a_schema_that_cannot_be_held_is_refused(client):
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "constraint.json_schema"):
        client.complete("a", json_schema={"$ref": "#"})
