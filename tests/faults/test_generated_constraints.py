"""Generated schemas, regexes and grammars: each is satisfied, or refused as the caller's error."""

import json
import re
from collections import Counter
from functools import cache

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted import ScriptedModel
from tests.support.servers import ServerThread
from tokenwire import FinishReason, TokenwireError

END = 2
EXAMPLES = 60


@pytest.fixture(scope="module")
def server(byte_level):
    model = ScriptedModel(byte_level, end_ids=frozenset({END}), speculation=True)
    with ServerThread(model.backend) as server:
        # The draws are even, but for a taste for whatever closes a value.
        closers = [byte_level.encode(text)[0] for text in '"]},']
        server.bias = {model.filler: -50, END: 12, **dict.fromkeys(closers, 9)}
        yield server


def holds(server, kind, constraints, satisfies):
    outcomes = Counter()

    @settings(max_examples=EXAMPLES)
    @given(constraint=constraints, seed=st.integers(0, 99))
    def check(constraint, seed):
        options = {"temperature": 1, "seed": seed, "logit_bias": server.bias, "max_tokens": 40}
        text = json.dumps(constraint) if kind == "json_schema" else str(constraint)
        try:
            answer = server.client.complete("Go", **options, **{kind: text})
        except TokenwireError as error:
            refusal = error
        else:
            whole = answer.finish_reason == FinishReason.FINISH_REASON_EOS
            assert not whole or satisfies(constraint, answer.text), answer.text
            outcomes["whole"] += whole
            return
        assert (refusal.code.name, refusal.field) == ("INVALID_ARGUMENT", f"constraint.{kind}")
        assert not re.search("panic|backtrace|non-verbose", refusal.message)

    check()
    assert outcomes["whole"] > EXAMPLES / 4


def keywords(fixed, **optional):
    return st.fixed_dictionaries({k: st.just(v) for k, v in fixed.items()}, optional=optional)


small = st.integers(0, 3)
bound = st.integers(-20, 20)
names = st.sampled_from(["a", "b", "é", 'q"'])
values = st.one_of(st.none(), st.booleans(), bound, names, st.lists(bound, max_size=2))
leaves = st.one_of(
    st.sampled_from([{"type": "boolean"}, {"type": "null"}, {"$ref": "#"}, {"not": {}}, {}]),
    keywords({"type": "integer"}, minimum=bound, exclusiveMaximum=bound, multipleOf=st.just(3)),
    keywords({"type": "number"}, exclusiveMinimum=bound, maximum=bound),
    keywords({"type": "string"}, minLength=small, maxLength=small, pattern=st.just("^[ab]+$")),
    st.fixed_dictionaries({"enum": st.lists(values, max_size=3)}),
    st.fixed_dictionaries({"const": values}),
)
schemas = st.recursive(
    leaves,
    lambda inner: st.one_of(
        keywords({"type": "array"}, items=inner, minItems=small, maxItems=small),
        keywords({"type": "array"}, prefixItems=st.lists(inner, min_size=1, max_size=2)),
        keywords(
            {"type": "object"},
            properties=st.dictionaries(names, inner, max_size=3),
            required=st.lists(names, max_size=2, unique=True),
            additionalProperties=st.just(False) | inner,
        ),
        st.dictionaries(
            st.sampled_from(["anyOf", "allOf", "oneOf"]),
            st.lists(inner, min_size=1, max_size=3),
            min_size=1,
            max_size=1,
        ),
    ),
    max_leaves=6,
)


def test_schemas(server):
    def is_valid(schema, text):
        try:
            return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
        except RecursionError:  # A schema that is its own branch has no defined meaning.
            return True

    holds(server, "json_schema", schemas, is_valid)


regexes = st.recursive(
    st.sampled_from(["a", "é", "[a-c]", "[^a]", r"\d", r"\.", "/", '"', ".", "", "(?=a)", "["]),
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds("({}){}".format, inner, st.sampled_from(["*", "+", "?", "{2}", "{0,3}"])),
    ),
    max_leaves=6,
)


@pytest.mark.filterwarnings("ignore:Possible nested set")
def test_regexes(server):
    holds(server, "regex", regexes, lambda regex, text: re.fullmatch(regex, text, re.ASCII))


class ContextFree(dict):
    """Each rule maps to its alternatives, which are lists of rules and of one-letter terminals."""

    def __str__(self):
        def spell(symbols):
            return " ".join(each if each in self else f'"{each}"' for each in symbols) or '""'

        return "\n".join(f"{name}: {' | '.join(map(spell, body))}" for name, body in self.items())

    def derives(self, text):
        """Find, by a fixed point, the spans of the text that each symbol derives."""
        ends = cache(lambda symbol, start: {start + 1} if text[start:][:1] == symbol else set())
        changed = True
        while changed:
            changed = False
            for name, body in self.items():
                for start in range(len(text) + 1):
                    for symbols in body:
                        places = {start}
                        for symbol in symbols:
                            places = {end for place in places for end in ends(symbol, place)}
                        changed |= not places <= ends(name, start)
                        ends(name, start).update(places)
        return len(text) in ends("start", 0)


RULES = ["start", "one", "two"]
alternatives = st.lists(
    st.lists(st.sampled_from([*"abc", *RULES]), max_size=3), min_size=1, max_size=3
)
grammars = st.fixed_dictionaries(dict.fromkeys(RULES, alternatives)).map(ContextFree)


def test_grammars(server):
    holds(server, "lark_grammar", grammars, ContextFree.derives)
