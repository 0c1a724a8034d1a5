"""The terminals for numbers against `Decimal`, and those for strings against `re`."""

import json
import operator
import re
from decimal import Decimal

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.schemas import grammar_of
from tokenwire_server.core.errors import CallError

BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
edges = st.one_of(
    st.integers(-1100, 1100),
    st.integers(-(2**70), 2**70),
    st.builds(lambda n, e: float(f"{n}e{e}"), st.integers(-999, 999), st.integers(-14, 14)),
    st.sampled_from([0, 1, 0.1, 1e-300, 1.7e308]),
)


def neighbours(edge):
    exact = Decimal(repr(edge))
    return [exact, -exact, exact * 10, exact / 10, exact + 1, exact - 1, exact * Decimal("1.001")]


@settings(max_examples=120)
@given(st.dictionaries(st.sampled_from([*BOUNDS]), edges, max_size=2), st.booleans(), edges)
def test_a_number_is_allowed_just_if_it_is_within_its_bounds(bounds, is_integer, other):
    def is_valid(number):
        is_within = all(BOUNDS[k](number, Decimal(repr(edge))) for k, edge in bounds.items())
        return is_within and (not is_integer or number == number.to_integral_value())

    numbers = [each for edge in (*bounds.values(), other) for each in neighbours(edge) if each]
    try:
        allows = grammar_of({"type": "integer" if is_integer else "number", **bounds})
    except CallError:
        assert not any(map(is_valid, [*numbers, Decimal(0)]))
        return
    for number in [*numbers, Decimal(0)]:
        plain = f"{number:f}"
        texts = [plain, plain + ("0" if "." in plain else ".0")]
        texts += (
            [] if is_integer or not number else [f"{number:e}", f"{number:E}".replace("+", "0")]
        )
        for text in texts:
            assert allows(text) == is_valid(number), text


def test_a_number_that_must_not_be_0_cannot_be_rounded_to_it():
    allows = grammar_of({"type": "number", "exclusiveMinimum": 0})
    assert [allows(text) for text in ("5e-324", "1e-324", "1e-999")] == [True, False, False]


ALPHABET = 'ab"/\\\n\x7féü\u20ac🦩🦪'
regexes = st.recursive(
    st.sampled_from(["a", '"', "/", r"\\", "é", "🦩", ".", "[^a]", "[é-🦩]", r"\n", r"\W"]),
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("(?:{}|{})".format, inner, inner),
        st.builds("(?:{}){}".format, inner, st.sampled_from(["*", "+", "?", "{2}"])),
    ),
    max_leaves=4,
)
anchored = st.builds(
    "{}{}{}".format, st.sampled_from(["", "^"]), regexes, st.sampled_from(["", "$"])
)


@settings(max_examples=120)
@given(
    st.lists(anchored, min_size=1, max_size=2), st.lists(st.text(ALPHABET, max_size=3), min_size=12)
)
def test_a_string_is_allowed_just_if_its_pattern_is_found_however_it_is_escaped(branches, texts):
    pattern = "|".join(f"({each})" for each in branches)
    allows = grammar_of({"type": "string", "pattern": pattern})
    for text in texts:
        is_found = bool(re.search(pattern.replace("$", r"\Z"), text, re.ASCII))
        for written in (json.dumps(text, ensure_ascii=False), json.dumps(text).replace("/", r"\/")):
            assert allows(written) == is_found, written
