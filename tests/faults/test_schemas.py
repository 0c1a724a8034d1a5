"""Schemas as libraries write them: what the grammar enforces, and what is left to the check."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import uuid
from typing import Annotated

import pydantic
import pytest

from tests.support.reference import user
from tests.support.schemas import PLAIN_TEMPLATE, SMALL, record
from tests.support.scripted import ScriptedModel
from tests.support.servers import ServerThread, refused, text_of, tokens_of
from tokenwire import FinishReason, TokenwireError

END = 2
EOS = FinishReason.FINISH_REASON_EOS
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
SET = {"type": "array", "items": INTEGER, "uniqueItems": True}


def insist(model, text):
    """Have the model write `text` after the prompt's `Say:`, or whatever it may in its place."""
    pieces, wanted = model.tokenizer.vocabulary.pieces, text.encode()
    of_byte = {byte: pieces.index(bytes([byte])) for byte in set(wanted)}

    def next_token(ids):
        done = len(b"".join(pieces[id_] for id_ in ids).partition(b"Say:")[2])
        return of_byte[wanted[done]] if done < len(wanted) else END

    model.runner.next_token = next_token


@pytest.fixture(scope="module")
def server(byte_level):
    model = ScriptedModel(byte_level, end_ids=frozenset({END}))
    with ServerThread(model.backend) as server:
        server.model = model
        yield server


@pytest.fixture
def say(server):
    def complete(text, schema, **options):
        insist(server.model, text)
        return server.client.complete(
            "Say:", json_schema=schema, max_tokens=len(text) + 1, **options
        )

    return complete


def violated(field="constraint.json_schema"):
    return refused("FAILED_PRECONDITION", "SCHEMA_VIOLATED", field)


def open_object(**properties):
    return {"type": "object", "properties": properties}


def text(pattern):
    return STRING | {"pattern": pattern}


PET = record(legs=SMALL)
AB = open_object(a=INTEGER, b=INTEGER)
NODE = {"$ref": "#/$defs/node"}
# Each has a schema, answers that can be written, and answers that the grammar prevents.
ENFORCED = {
    "wrapper": ({"name": "pet", "strict": True, "schema": PET}, ['{"legs":4}'], ["{}", "1"]),
    "response format": (
        {"type": "json_schema", "json_schema": {"name": "pet", "schema": PET}},
        ['{"legs":4}'],
        ["{}"],
    ),
    "nullable": (STRING | {"nullable": True}, ["null", '"a"'], ["1"]),
    "nullable enum": (STRING | {"enum": ["a"], "nullable": True}, ["null", '"a"'], ['"b"']),
    "nullable reference": (
        {"nullable": True, "allOf": [{"$ref": "#/definitions/p"}], "definitions": {"p": PET}},
        ["null", '{"legs":4}'],
        ["{}"],
    ),
    "draft 4 bound": (INTEGER | {"minimum": 1, "exclusiveMinimum": True}, ["2"], ["1"]),
    "draft 4 tuple": ({"items": [INTEGER], "additionalItems": False}, ["[1]"], ["[1,1]", '["a"]']),
    "draft 4 id": (
        {"id": "http://example.invalid/a.json", "$ref": "b.json"}
        | {"definitions": {"b": {"id": "b.json"} | INTEGER}},
        ["1"],
        ['"a"'],
    ),
    "draft 4 has no if": (
        {"$schema": "http://json-schema.org/draft-04/schema#", "if": {}, "then": False} | INTEGER,
        ["1"],
        ['"a"'],
    ),
    "draft 3 required": (open_object(a=INTEGER | {"required": True}), ['{"a":1}'], ["{}"]),
    "meta-schema": (
        {"$ref": "http://json-schema.org/draft-07/schema#/definitions/nonNegativeInteger"},
        ["0"],
        ["-1"],
    ),
    "dynamic reference": (
        {"$dynamicAnchor": "n", "type": "array", "items": {"$dynamicRef": "#n"}},
        ["[[],[[]]]"],
        ["[1]"],
    ),
    "malformed annotations": (INTEGER | {"title": 1, "pattern": "(", "format": 2}, ["1"], ["[]"]),
    "unknown format": (STRING | {"format": "colour"}, ['"red"'], ["1"]),
    "calendar": (STRING | {"format": "date"}, ['"2024-02-29"'], ['"2023-02-29"', '"1900-02-29"']),
    "any key": (
        {"propertyNames": STRING, "additionalProperties": INTEGER},
        ['{"a":1}'],
        ['{"a":[]}'],
    ),
    "listed keys": ({"propertyNames": {"enum": ["a", "b"]}}, ['{"b":1}'], ['{"c":1}']),
    "keys by pattern": (
        open_object(ab=STRING)
        | {"propertyNames": {"pattern": "^a", "maxLength": 2}, "additionalProperties": INTEGER},
        ['{"ab":"","ac":1}'],
        ['{"b":1}', '{"abc":1}', '{"ac":""}'],
    ),
    "overlapping patterns": (
        {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}},
        ['{"a":1,"ab":5,"b":""}'],
        ['{"ab":1}', '{"ab":""}'],
    ),
    "decimal": (text(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ['"-1.5"', '".5"'], ['""', '"-."']),
    "email": (
        text(r"^(?!\.)(?!.*\.\.)[\w.+-]*[\w+-]@([a-z\d][a-z\d-]*\.)+[a-z]{2,}$"),
        ['"a.b@c.de"'],
        ['".a@c.de"', '"a..b@c.de"'],
    ),
    "password": (text(r"^(?=.*[A-Z])(?=.*\d).{4,99}$"), ['"a1Bc"'], ['"a1bc"', '"A1"']),
    "inner lookahead": (text(r"^[A-Z]{2}(?!00)\d\d$"), ['"DE01"'], ['"DE00"']),
    "duration": (
        text(r"^P(?:\d+W|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$"),
        ['"P1DT2H"', '"P3W"'],
        ['"P"', '"P1DT"'],
    ),
    "any double": ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, ["-2.5"], ["[]"]),
    "word boundary": (text(r"\bcat\b"), ['"a cat"'], ['"cats"']),
    "loose syntax": (text(r"^[\w-.]{,2}\_{x}\Z"), ['"a-_{x}"'], ['"a,_{x}"']),
    "Rust's classes": (text("^[[:upper:]][a-c&&[^b]]$"), ['"Qc"'], ['"qc"', '"Qb"']),
    "set of an enum": ({"items": {"enum": [1, 2]}, "uniqueItems": True}, ["[2,1]"], ["[1,1]"]),
    "one of two keys": (
        AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        ['{"a":1}', '{"b":1}'],
        ["{}", '{"a":1,"b":1}'],
    ),
    "not a word": (STRING | {"not": {"enum": ["no"]}}, ['"not"', '""'], ['"no"']),
    "not a number": (INTEGER | {"not": {"const": 0}}, ["-1", "1"], ["0"]),
    "never": (open_object(a={"not": {}}), ["{}"], ['{"a":1}']),
    "if": (
        AB
        | {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}}
        | {"else": {"properties": {"b": False}}},
        ['{"a":1,"b":1}', '{"a":2}'],
        ['{"a":1}', '{"a":2,"b":1}'],
    ),
    "dependencies": (AB | {"dependencies": {"a": ["b"]}}, ['{"a":1,"b":1}', "{}"], ['{"a":1}']),
    "some property": (AB | {"minProperties": 1}, ['{"b":1}'], ["{}"]),
    "more properties than are listed": (
        AB | {"minProperties": 3},
        ['{"c":1,"b":1,"a":1}'],
        ['{"a":1,"b":1}'],
    ),
    "a condition on a free object": (
        {"type": "object", "dependentRequired": {"a": ["b"]}},
        ['{"c":1}', '{"a":1,"c":1,"b":1}'],
        ['{"a":1}'],
    ),
    "a set of many values": (
        {"items": {"enum": [*range(40)]}, "uniqueItems": True},
        ["[39,3,0]"],
        ["[39,3,39]"],
    ),
    "an option that no text matches": (
        open_object(a=text("^x+$") | {"maxLength": 0}, b=text("^x") | {"not": text("^.")}),
        ["{}"],
        ['{"a":""}', '{"b":"x"}'],
    ),
    "one property": (AB | {"maxProperties": 1}, ['{"b":1}', "{}"], ['{"a":1,"b":1}']),
    "unevaluated": ({"allOf": [AB], "unevaluatedProperties": False}, ['{"a":1}'], ['{"c":1}']),
    "recursion beside keywords": (
        NODE | {"$defs": {"node": open_object(a=INTEGER, n=NODE | {"required": ["a"]})}},
        ['{"n":{"a":1,"n":{"a":1}}}'],
        ['{"n":{}}'],
    ),
    "endless option": (
        open_object(n=NODE) | {"$defs": {"node": record(n=NODE)}},
        ["{}"],
        ['{"n":{"n":{}}}'],
    ),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), ENFORCED.values(), ids=ENFORCED)
def test_the_grammar_enforces(say, schema, valid, invalid):
    for each in valid:
        answer = say(each, schema)
        assert (answer.text, answer.finish_reason) == (each, EOS)
    for each in invalid:
        answer = say(each, schema)
        assert (answer.text, answer.finish_reason) != (each, EOS)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "keyword", "path"),
    [
        (open_object(a=SET), '{"a":[1,2]}', '{"a":[1,1]}', "uniqueItems", "/a"),
        (
            {"anyOf": [{"items": SET, "type": "array"}, STRING]},
            "[[]]",
            "[[1,1]]",
            "uniqueItems",
            "/0",
        ),
        ({"contains": {"const": 2}}, "[1,2]", "[1]", "contains", ""),
        (open_object(**{"/": {"format": "regex"}}), '{"/":"a"}', '{"/":"("}', "format", "/~1"),
        (text(r"^(.)\1$"), '"aa"', '"ab"', "pattern", ""),
        (
            {"type": "object", "minProperties": 2},
            '{"a":1,"b":1}',
            '{"a":1,"a":1}',
            "minProperties",
            "",
        ),
        ({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, "4", "6", "oneOf", ""),
        ({"multipleOf": 1e-12}, "0.3", "0.0000000000001", "multipleOf", ""),
    ],
)
def test_the_check_holds_the_rest(say, schema, valid, invalid, keyword, path):
    assert say(valid, schema).parsed == json.loads(valid)
    with violated() as caught:
        say(invalid, schema)
    assert caught.value.metadata == {"instance_path": path, "keyword": keyword, "choice": "0"}
    assert f"breaks {keyword} at {path}" in caught.value.message


def test_an_invalid_answer_arrives_whole_and_fails_again_when_it_is_resumed(server):
    insist(server.model, "[1,22,1]")
    chunks, options = [], {"prompt": "Say:", "json_schema": SET}
    with violated():
        chunks.extend(server.client.generate(**options))
    assert text_of(chunks) == "[1,22,1]"
    assert not any(chunk.finish_reason for chunk in chunks)
    token, ids = chunks[0].start.resume_token, tokens_of(chunks)
    assert ids[-1] == END
    for cut in (3, len(ids) - 1, len(ids)):
        with violated():
            server.client.complete(
                resume={"resume_token": token, "token_ids": ids[:cut]}, **options
            )
    valid = {"resume_token": token, "token_ids": [*server.model.tokenizer.encode("[1,2]"), END]}
    assert server.client.complete(resume=valid, **options).finish_reason == EOS


def test_an_answer_that_is_cut_is_not_checked(say):
    answer = say("[1,1]", SET, stop="]")
    assert answer.finish_reason == FinishReason.FINISH_REASON_STOP_SEQUENCE


def test_each_choice_is_checked(server):
    insist(server.model, "")
    pair = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
    options = {"n": 4, "seed": 1, "temperature": 1}
    choices = server.client.complete("Say:", json_schema=pair, **options).choices
    without_one = [choice.index for choice in choices if "1" not in choice.text]
    assert without_one
    assert 0 not in without_one
    with violated() as caught:
        server.client.complete("Say:", json_schema=pair | {"contains": {"const": 1}}, **options)
    assert int(caught.value.metadata["choice"]) in without_one


def test_the_check_sees_neither_the_echo_nor_what_a_hook_writes(scripted):
    model, server = scripted(settings={"extension": ("tests.faults.test_resume:Numbers",)})
    insist(model, "[7]")
    answer = server.client.complete("Say:", json_schema=SET, echo=True)
    assert (answer.text, answer.finish_reason) == ("Say:1[273]4", EOS)


def test_each_call_is_checked_against_its_own_tool(scripted):
    model, server = scripted(
        chat_template=f"{PLAIN_TEMPLATE}Say:", settings={"tool_format": "hermes"}
    )
    tools = [{"name": "any", "parameters": {}}, {"name": "set", "parameters": record(a=SET)}]

    def call(*names, **options):
        blocks = (f'{{"name": "{name}", "arguments": {{"a": [1, 1]}}}}' for name in names)
        insist(model, "\n".join(f"<tool_call>\n{block}\n</tool_call>" for block in blocks))
        return server.client.complete(messages=user("Hi"), tools=tools, **options).tool_calls

    assert len(call("any", "any", tool_choice="required")) == 2
    assert len(call("any", json_schema=SET | {"minItems": 1})) == 1
    assert len(call("set")) == 1  # Nothing is enforced.
    with violated("chat.tools[1].parameters_json"):
        call("any", "set", tool_choice="required")


def test_a_costly_check_fails_only_its_own_request(say):
    schema = {"type": "array", "contains": {"not": text(r"^(a*)*\1b")}}
    with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED", "constraint.json_schema") as caught:
        say(json.dumps(["a" * 60 + "!b"]), schema)
    assert "checking the answer takes more than the limit" in caught.value.message
    assert say('["a"]', schema).parsed == ["a"]


def test_references_that_double_at_each_level_are_bounded(say):
    refer = [{"$ref": f"#/$defs/d{level}"} for level in range(61)]
    levels = {f"d{n}": {"anyOf": [refer[n + 1], refer[n + 1]]} for n in range(60)}
    schema = {"type": "array", "contains": refer[0], "$defs": levels | {"d60": STRING}}
    assert say('["a"]', schema).parsed == ["a"]
    with pytest.raises(TokenwireError) as caught:
        say("[1]", schema)
    assert caught.value.reason in ("SCHEMA_VIOLATED", "LIMIT_EXCEEDED")


@pytest.mark.parametrize("width", ["enum", "name"])
def test_a_schema_cannot_multiply_its_own_text(say, width):
    long = {"enum": ["a" * 100_000]} if width == "enum" else {"required": ["a" * 100_000]}
    branches = [{"minLength": n, "minProperties": n} for n in range(1000)]
    with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED", "constraint.json_schema") as caught:
        say("", long | {"anyOf": branches})
    assert "steps" in caught.value.message


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Size(enum.IntEnum):
    SMALL, LARGE = 1, 2


def some(kind):
    return Annotated[kind, pydantic.Field(min_length=1, max_length=2)]


@pytest.mark.parametrize(
    "kind",
    [
        *(datetime.date, datetime.datetime, datetime.time, uuid.UUID, pydantic.UUID7),
        *(ipaddress.IPv4Address, ipaddress.IPv4Interface, pydantic.IPvAnyAddress),
        *(
            fractions.Fraction,
            Annotated[pydantic.Base64Bytes, pydantic.Field(max_length=8)],
            set[Colour],
        ),
        *(some(dict[Colour, bool]), some(dict[Size, bool]), some(dict[datetime.date, bool])),
        Annotated[decimal.Decimal, pydantic.WithJsonSchema(ENFORCED["decimal"][0])],
    ],
    ids=lambda kind: str(kind)[-40:],
)
def test_pydantic_reads_a_random_answer(server, kind):
    model = pydantic.create_model("Model", __config__={"extra": "forbid"}, value=(kind, ...))
    insist(server.model, "")
    bias = dict.fromkeys((server.model.tokenizer.encode(each)[0] for each in '"]}'), 5)
    options = {"temperature": 1, "seed": 1, "n": 2, "logit_bias": bias, "max_tokens": 100}
    for choice in server.client.complete("Say:", json_schema=model, **options).choices:
        assert choice.finish_reason == EOS
        model.model_validate_json(choice.text)
