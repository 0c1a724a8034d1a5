"""Varied JSON Schemas, with bounds so that even a tiny model soon ends its answer."""

from llguidance import LLMatcher, LLTokenizer

from tokenwire_server.formats.lark import Lark
from tokenwire_server.formats.values.rules import JSON, ValueRules
from tokenwire_server.schemas.schema import Schema

PLAIN_TEMPLATE = "{{ tools[0] }}{{ messages }}"  # It stays short, however many tools there are.
WORD = {"type": "string", "maxLength": 8}
SMALL = {"type": "integer", "minimum": -20, "maximum": 99}


def grammar_of(schema):
    """Return a function that tells whether the schema's grammar allows a whole text."""
    lark = Lark({}, "field")
    source = lark.source(ValueRules(lark, JSON).of(Schema("field", schema).root))
    start = LLMatcher(LLTokenizer("byte"), source, log_level=0)
    assert not start.get_error()

    def allows(text):
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return allows


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def few(items, least=0):
    return {"type": "array", "items": items, "minItems": least, "maxItems": 3}


SCHEMAS = {
    "boolean": {"type": "boolean"},
    "null": {"type": "null"},
    "bare integer": SMALL,
    "exclusive bounds": {"type": "integer", "exclusiveMinimum": 997, "exclusiveMaximum": 1003},
    "multiple": {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 700},
    "fraction": record(p={"type": "number", "minimum": 0.25, "maximum": 0.5}),
    "negative": record(t={"type": "number", "minimum": -3, "exclusiveMaximum": 0}),
    "length": {"type": "string", "minLength": 3, "maxLength": 5},
    "pattern": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "date": record(day={"type": "string", "format": "date"}),
    "uuid": {"type": "string", "format": "uuid"},
    "ipv4": {"type": "string", "format": "ipv4"},
    "enum": {"enum": ["red", "green", 'a "quote"', "back\\slash"]},
    "mixed enum": {"enum": [1, "1", None, [1], {"one": 1}]},
    "const": {"const": {"a": [1, 2, {"b": None}]}},
    "special text": {"const": "<|im_end|>"},
    "non-ASCII keys": record(**{"größe": SMALL, "名前": WORD, "🦩": {"type": "boolean"}}),
    "non-ASCII enum": record(city={"enum": ["Zürich", "東京", "𠮷野家"]}),
    "odd keys": record(**{"": SMALL, "a b": SMALL, "$ref": SMALL, "enum": WORD}),
    "nested": record(user=record(name=WORD, home=record(floor=SMALL))),
    "optional": record(a=SMALL, b=WORD, c=SMALL) | {"required": ["b"]},
    "empty object": record(),
    "nullable": record(note={"type": ["string", "null"], "maxLength": 6}),
    "list": few(SMALL, 2),
    "list of records": few(record(id=SMALL), 1),
    "matrix": few(few({"type": "boolean"}, 1), 2),
    "tuple": {"type": "array", "prefixItems": [WORD, SMALL], "items": False, "minItems": 2},
    "any of": {"anyOf": [record(ok=SMALL), record(error=WORD)]},
    "one of": {"oneOf": [record(kind={"const": k}, size=SMALL) for k in ("cat", "dog")]},
    "all of": {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 12}]},
    "$defs": record(a={"$ref": "#/$defs/n"}, b={"$ref": "#/$defs/n"}) | {"$defs": {"n": SMALL}},
    "definitions": {"$ref": "#/definitions/a~1b", "definitions": {"a/b": record(w=WORD)}},
    "recursive": record(v=SMALL, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "lookahead": {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?\d{0,2}\.?\d{0,2}$"},
    "set": {"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True},
    "listed keys": {"type": "object", "propertyNames": {"enum": ["a", "b"]}}
    | {"additionalProperties": SMALL},
    "one of two keys": record(a=SMALL, b=SMALL)
    | {"required": [], "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "map": {"type": "object", "patternProperties": {"^k[0-9]$": SMALL}, "maxProperties": 2}
    | {"additionalProperties": False},
}
