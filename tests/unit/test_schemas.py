"""Both forms of a generated schema against `jsonschema`, and its patterns against `re`."""

import itertools
import json
import re
from concurrent.futures import Future

import jsonschema
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.schemas import grammar_of
from tokenwire_server.constraints.check import AnswerCheck, AnswerSchemas
from tokenwire_server.core.errors import CallError
from tokenwire_server.core.types import Delta, Ending, FinishReason, ToolCall
from tokenwire_server.schemas.patterns import Patterns
from tokenwire_server.schemas.schema import Schema
from tokenwire_server.schemas.validator import Validators

SCALARS = [None, True, False, -1, 0, 1, 2, 1.5, "", "a", "b", "ab"]
KEYS = ["a", "b", "ab"]
INSTANCES = [
    *SCALARS,
    *([*items] for size in range(3) for items in itertools.product([0, 1, "a"], repeat=size)),
    *(
        {key: value for key, value in zip(KEYS, values, strict=True) if value is not ...}
        for values in itertools.product([..., 0, "a", {"a": 1}], repeat=3)
    ),
]

count, key = st.integers(0, 2), st.sampled_from(KEYS)
keys = st.lists(key, max_size=2, unique=True)
pattern = st.sampled_from(["^a", "b$", "^(?!a)", "^.$"])
kind = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
PLAIN = {
    "type": kind | st.lists(kind, min_size=1, max_size=3, unique=True),
    "const": st.sampled_from(INSTANCES),
    "enum": st.lists(st.sampled_from(SCALARS), min_size=1, max_size=3),
    "pattern": pattern,
    "required": keys,
    "uniqueItems": st.booleans(),
    "dependentRequired": st.dictionaries(key, keys, max_size=2),
    **dict.fromkeys(["minimum", "exclusiveMaximum", "minLength", "maxLength"], count),
    **dict.fromkeys(["minItems", "maxItems", "minProperties", "maxProperties"], count),
}


def some_of(keywords):
    pairs = st.one_of(st.tuples(st.just(name), values) for name, values in keywords.items())
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


def applying(inner):
    several = st.lists(inner, min_size=1, max_size=3)
    keywords = dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several)
    singles = ["not", "items", "contains", "additionalProperties", "propertyNames"]
    keywords |= dict.fromkeys([*singles, "unevaluatedProperties"], inner)
    keywords |= dict.fromkeys(["properties", "dependentSchemas"], st.dictionaries(key, inner))
    keywords["patternProperties"] = st.dictionaries(pattern, inner, max_size=2)
    condition = st.fixed_dictionaries({"if": inner}, optional={"then": inner, "else": inner})
    return st.builds(dict.__or__, some_of(keywords) | condition, st.just({}) | some_of(PLAIN))


schemas = applying(st.recursive(st.booleans() | some_of(PLAIN), applying, max_leaves=4))


@settings(max_examples=150)
@given(schemas)
def test_the_check_is_exact_and_the_grammar_loses_no_valid_value(original):
    is_valid = jsonschema.Draft202012Validator(original).is_valid
    try:
        schema = Schema("field", original)
    except CallError:
        assert not any(map(is_valid, INSTANCES))
        return
    validators = Validators()
    validators.load({"field": schema.source})
    allows = grammar_of(original)
    # The grammar takes one branch of a union, so it allows only the keys that this one evaluates.
    may_narrow = "unevaluatedProperties" in schema.source
    has_listing = '"properties"' in schema.source  # Such an object gets no other keys.
    for instance in INSTANCES:
        valid = is_valid(instance)
        assert valid == (not validators.validate([("field", json.dumps(instance))])), instance
        if valid and not (may_narrow or (has_listing and has_keys(instance))):
            assert any(map(allows, in_each_order(instance))), instance


def has_keys(instance):
    return isinstance(instance, dict) and bool(instance)


def in_each_order(instance):
    if not isinstance(instance, dict):
        return [json.dumps(instance)]
    return (json.dumps(dict(order)) for order in itertools.permutations(instance.items()))


TEXTS = ["".join(each) for size in range(5) for each in itertools.product("ab-", repeat=size)]
regexes = st.recursive(
    st.sampled_from(["a", "b", "-", ".", "[^a]", r"\w", "^", "$", r"\b"]),
    lambda inner: st.one_of(
        st.builds("{}{}{}".format, inner, inner, inner),
        st.builds("(?:{}|{})".format, inner, inner),
        st.builds("(?{}{})".format, st.sampled_from("=!"), inner),
        st.builds("(?:{}){}".format, inner, st.sampled_from(["*", "+", "?", "{2}", "{0,2}"])),
    ),
    max_leaves=8,
)


@settings(max_examples=200)
@given(regexes)
def test_a_regex_without_its_lookaheads_matches_the_same_texts(regex):
    plain = Patterns().plain([regex])
    assert not re.search(r"\(\?[=!]|\\b", "".join(plain))
    for text in TEXTS:
        assert all(re.search(each, text) for each in plain) == bool(re.search(regex, text)), text


def test_the_pieces_of_a_call_are_joined_for_the_check():
    class Worker:
        def validate(self, texts):
            self.texts = texts
            return Future()

    worker = Worker()
    check = AnswerCheck(AnswerSchemas(tools={"f": Schema("field", {})}), worker)
    calls = [ToolCall(0, "id", "f", "{"), ToolCall(0, arguments="}"), ToolCall(1, "id", "g", "{}")]
    assert not any(check.feed(Delta([], "", tool_calls=[call])) for call in calls)
    assert check.feed(Delta([], "", Ending(FinishReason.TOOL_CALLS)))
    assert worker.texts == [("field", "{}")]
