"""Constraints that are refused, large logprobs, and `n` under admission."""

from typing import Literal

import pydantic
import pytest

from tests.support.schemas import record
from tests.support.scripted import ScriptedModel
from tests.support.servers import TIMEOUT, ServerThread, refused, tokens_of
from tokenwire import Client, Completion, FinishReason
from tokenwire.v1 import generation_pb2 as pb

SELF = {"$ref": "#"}


@pytest.fixture(scope="module")
def idle(byte_level):
    model = ScriptedModel(byte_level, end_ids=frozenset({2}))
    with ServerThread(model.backend) as server:
        yield server.client
    assert not model.runner.batches


def chain(length, link):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"not": {}}}}


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("json_schema", '{\n"type": }', "line 2"),
        ("json_schema", "", "not valid JSON"),
        ("json_schema", "false", "must be a JSON object"),
        ("json_schema", '{"maximum": 1e999}', "not a finite number"),
        ("json_schema", {"type": "strng"}, "strng"),
        ("json_schema", {"type": "object", "required": "a", "minItems": "x"}, "#/required"),
        ("json_schema", SELF, "no value satisfies it"),
        ("json_schema", record(a=SELF), "can never end"),
        ("json_schema", {"type": "array", "minItems": 1, "items": {"anyOf": [SELF]}}, "never end"),
        ("json_schema", record(a=record(b={"enum": []})), "no value satisfies it at /a/b"),
        ("json_schema", {"$anchor": "a"} | record(a={"$ref": "#a"}), "can never end"),
        ("json_schema", {"$ref": "#/absent"}, "does not exist"),
        ("json_schema", {"$ref": "https://example.invalid/s.json"}, "is remote"),
        ("json_schema", {"$id": "urn:a", "$ref": "file:///absent.json"}, "is remote"),
        ("json_schema", record(a={"pattern": "(a"}), "#/properties/a/pattern has a malformed"),
        ("json_schema", {"not": {}, "x-guidance": {"lenient": True}}, "no value satisfies"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 1}, "no value satisfies"),
        ("json_schema", chain(500, lambda ref: record(a=ref)), ""),
        ("regex", "(a", "unclosed group"),
        ("regex", "(?=a)", "look-around"),
        ("regex", "[a&&b]", "no text satisfies it"),
        ("regex", "(" * 4000 + ")" * 4000, ""),
        ("choices", [], "is empty"),
        ("lark_grammar", 'start: a\na: "x" b', "2("),
        ("regex", "a\\", "middle of an escape"),
        ("lark_grammar", '{"grammars": []}', "is JSON"),
        ("lark_grammar", 'start: "a"\n}\nmore: %lark {\nstart: "b"', ""),
        ("lark_grammar", 'start: %json {"not": {}, "x-guidance": {"lenient": true}}', "not"),
        ("lark_grammar", "start: " + "(" * 1900 + '"a"' + ")" * 1900, ""),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_constraint_is_refused_before_admission(idle, kind, value, cause):
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", f"constraint.{kind}") as caught:
        idle.complete("a", **{kind: value})
    assert cause in caught.value.message


@pytest.mark.parametrize(
    "schema",
    [
        {"description": "x" * 2**18},
        '{"items":' * 65 + "{}" + "}" * 65,
        "[" * 100_000,
        chain(500, lambda ref: {"items": {"items": {"items": {"items": ref}}}}),
        chain(500, lambda ref: {"allOf": [ref, {"type": "object"}]}),
    ],
    ids=["size", "depth", "recursion", "references", "intersections"],
)
def test_the_limits_of_a_schema(idle, schema):
    with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED", "constraint.json_schema"):
        idle.complete("a", json_schema=schema)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"regex": "a", "min_tokens": 1}, "stopping.min_tokens"),
        ({"regex": "a", "suppress_eos": True}, "stopping.suppress_eos"),
        ({"logprobs": 21}, "output.logprobs"),
        ({"prompt_logprobs": -1}, "output.prompt_logprobs"),
        ({"n": 0}, "n"),
        ({"n": 65}, "n"),
    ],
)
def test_bad_values(idle, options, field):
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", field):
        idle.complete("a", **options)


def test_a_constraint_overrides_the_operators_minimum_and_holds_on_resume(scripted):
    model, server = scripted(settings={"default": ("min_tokens=50", "suppress_eos=true")})
    answer = server.client.complete("Go", choices=[f"{n} b" for n in range(5000)], seed=1)
    assert answer.finish_reason == FinishReason.FINISH_REASON_EOS
    start = server.client.complete("Go", regex="b+", max_tokens=2).choices[0].start
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "resume.token_ids"):
        resumed = {"resume_token": start.resume_token, "token_ids": [model.filler]}
        server.client.complete("Go", regex="b+", max_tokens=2, resume=resumed)


def test_many_logprobs_read_late_stay_under_the_message_limit(scripted, byte_level):
    model, server = scripted(slots=1, context_length=2**14, batch_tokens=512)
    pieces = byte_level.vocabulary.pieces
    longest = sorted(range(len(pieces)), key=lambda token: len(pieces[token]))[-20:]
    model.runner.runners_up = longest
    window = [("grpc.http2.lookahead_bytes", 256), ("grpc.http2.bdp_probe", 0)]
    with Client(server.target, options=window) as client:
        options = {"logprobs": 20, "prompt_logprobs": 20, "max_tokens": 4000}
        stream = client.generate(tokens=[300] * 4000, **options)
        chunks = [next(stream)]
        server.wait_for_load(running=0)
        chunks += stream
    choice = Completion.join(chunks).choices[0]
    assert len(choice.logprobs) == len(choice.prompt_logprobs) == len(tokens_of(chunks)) == 4000
    assert choice.ByteSize() > 8 * 2**20
    assert max(chunk.ByteSize() for chunk in chunks) < 2**20
    assert max(sum(s.logit_rows for s in batch) for batch in model.runner.batches) == 64


def test_each_choice_takes_a_place_and_all_enter_or_none(scripted):
    model, server = scripted(slots=2, settings={"max_queue": 3})
    model.runner.pause()
    call = server.stub.Generate(pb.GenerateRequest(prompt="Go", n=3, stopping={"max_tokens": 2}))
    server.wait_for_load(running=2, waiting=1)
    with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
        server.client.complete("Go", n=3)
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "n"):
        server.client.complete("Go", n=server.client.get_model().limits.choices + 1)
    server.wait_for_load(running=2, waiting=1)
    model.runner.resume()
    assert [choice.text for choice in Completion.join(call).choices] == ["aa"] * 3


def test_choices_end_apart_and_one_failure_ends_them_all(scripted):
    model, server = scripted(context_length=2**20)
    [good], [bad] = model.tokenizer.encode("x"), model.tokenizer.encode("y")
    options = {"n": 4, "seed": 1, "temperature": 1, "logit_bias": {good: 100, bad: 100}}
    choices = server.client.complete("Go", stop="xx", max_tokens=3, **options).choices
    endings = {FinishReason.Name(choice.finish_reason) for choice in choices}
    assert endings == {"FINISH_REASON_STOP_SEQUENCE", "FINISH_REASON_MAX_TOKENS"}
    model.script([*model.tokenizer.encode("Go"), bad], None)
    with refused("INTERNAL", "JOB_FAILED"):
        server.client.complete("Go", timeout=TIMEOUT, **options)
    server.wait_for_load(running=0)


def test_each_choice_has_its_own_copy_of_a_hook(scripted):
    _, server = scripted(settings={"extension": ("tests.faults.test_resume:Numbers",)})
    choices = server.client.complete("Go", n=2, max_tokens=2).choices
    assert [choice.text for choice in choices] == ["1a2a"] * 2


def test_forced_tokens_share_a_step_and_are_the_same_as_one_by_one(scripted):
    model, server = scripted()
    regex = "a_long_property_name is (true|false), and another_long_one is [12] of them"
    options = {"regex": regex, "seed": 1, "temperature": 1}
    jumped = server.client.complete("Go", **options).token_ids
    assert len(model.runner.batches) <= 5 < len(jumped) / 3
    # Logprobs need each token's logits.
    assert server.client.complete("Go", logprobs=0, **options).token_ids == jumped
    assert server.client.complete("Go", max_tokens=2, **options).token_ids == jumped[:2]
    assert server.client.complete("Go", choices=["only this"]).text == "only this"


def test_a_grammar_too_deep_for_the_stack_is_refused(idle):
    rules = "".join(f"a{number}: a{number + 1}\n" for number in range(6000))
    with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED", "constraint.lark_grammar"):
        idle.complete("a", lark_grammar=f'start: a0\n{rules}a6000: "a"')


@pytest.mark.parametrize("rule", ['/a+/ "a"', '("x" | "y") /a+/ "a"', '"a" start'])
def test_a_grammar_that_never_ends_meets_the_token_limit(scripted, rule):
    answer = scripted()[1].client.complete("Go", lark_grammar=f"start: {rule}", max_tokens=5)
    assert answer.finish_reason == FinishReason.FINISH_REASON_MAX_TOKENS


def test_a_whole_answer_is_eos_and_bare_whatever_else_is_asked(scripted):
    client = scripted()[1].client
    for options in ({"stop": "<|im_end|>"}, {"stop_token_ids": [2]}, {"keep_special_tokens": True}):
        assert client.complete("Go", json_schema={"const": [1]}, **options).parsed == [1]


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


class Visit(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    id: pydantic.UUID4
    count: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)
    code: pydantic.SecretStr = pydantic.Field(max_length=2)


def test_what_pydantic_commonly_writes_is_enforced(scripted):
    answer = scripted()[1].client.complete("Go", json_schema=Visit, temperature=1, seed=1)
    assert answer.parsed.id.version == 4
