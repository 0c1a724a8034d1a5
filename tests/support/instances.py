"""Random schemas, each with a valid value, and the ways in which models write JSON."""

import json
from functools import partial

_UNICODE = partial(json.dumps, ensure_ascii=False)
STYLES = {
    "compact": partial(_UNICODE, separators=(",", ":")),
    "spaced": _UNICODE,
    "indented": partial(_UNICODE, indent=2),
    "tabs": lambda value: _UNICODE(value, indent="\t", separators=(",", " : ")),
    "escaped": lambda value: json.dumps(value, indent=4).replace("/", "\\/"),
}

_KEYS = ["id", "name", "name_2", "Total", "größe", "名前", "a/b", "type", "x.y", "tags[]"]
_TEXTS = ["José", "a/b", 'say "hi"', "it's", "two\nlines", "C:\\dir", "🦩 x", "\x1b[0m", "a < b"]
_SHAPED = [
    ({"format": "date"}, "2024-02-29"),
    ({"format": "date-time"}, "2031-07-04T09:30:00.25+02:00"),
    ({"format": "email"}, "o'hara+news@mail.example.org"),
    ({"format": "uri"}, "https://example.org/a?b=1&c=%20#d"),
    ({"format": "ipv6"}, "::ffff:10.0.0.1"),
    ({"format": "duration"}, "P3DT4H"),
    ({"pattern": "^[A-ZÀ-Þ][a-zß-ÿ]+$"}, "Éloïse"),
    ({"pattern": r"\d/\d"}, "about 3/4 of it"),
    ({"pattern": "^a|z$", "maxLength": 4}, "ñ🦩\tz"),
    ({"pattern": "^(?=.*é).{2,9}$"}, "café"),
    ({"not": {"enum": ["no", "né"]}}, "née"),
]
_INTEGERS = [0, 7, -3, 5179, 2**53 + 1, 1234567890123456789, -(2**63), 10**30 + 1]
_FRACTIONS = [0.5, -12.75, 40.0, 0.001, 1e-07, -2.5e-12, 6.02e23, 1.5e300]


def instance(random, depth=0):
    """Return a schema and a value that satisfies it."""
    kinds = [_string, _string, _number, _number, _word, _listed]
    kinds += [record_instance, record_instance, _array, _union, _mapping] * (depth < 3)
    return random.choice(kinds)(random, depth + 1)


def record_instance(random, depth=0):
    """The value has the required keys in the schema's order, and optional ones anywhere."""
    members = {key: instance(random, depth + 1) for key in random.sample(_KEYS, 4)}
    required = [key for key in members if random.random() < 0.5]
    schema = {"type": "object", "properties": {k: s for k, (s, _) in members.items()}}
    schema["required"] = random.sample(required, len(required))
    extras = [key for key in members if key not in required and random.random() < 0.7]
    if random.random() < 0.3:
        members["more"], extras = instance(random, 3), [*extras, "more"]
        schema["additionalProperties"] = members["more"][0]
    keys = required.copy()
    for key in extras:
        keys.insert(random.randint(0, len(keys)), key)
    if random.random() < 0.2:
        schema |= {"minProperties": len(keys), "maxProperties": len(keys) + random.randint(0, 1)}
    return schema, {key: members[key][1] for key in keys}


def _string(random, depth):
    text = random.choice(_TEXTS)
    lengths = {"minLength": len(text), "maxLength": len(text)}
    keywords, text = random.choice([({}, text), (lengths, text), random.choice(_SHAPED)])
    return {"type": "string", **keywords}, text


def _number(random, depth):
    if random.random() < 0.15:
        step, value = random.choice([(5, -35), (0.25, 2.5), (0.5, 4.0), (3, 10**20 + 2)])
        return {"type": "number", "multipleOf": step}, value
    kind, values = random.choice([("integer", _INTEGERS), ("number", _FRACTIONS + _INTEGERS)])
    low, value, high = sorted(random.choices(values, k=3))
    bounds = {"exclusiveMinimum" if low < value else "minimum": low, "maximum": high}
    return {"type": kind} | {k: v for k, v in bounds.items() if random.random() < 0.6}, value


def _word(random, depth):
    value = random.choice([True, False, None])
    return {"type": "null" if value is None else "boolean"}, value


def _listed(random, depth):
    values = random.sample([*_TEXTS, *_INTEGERS, *_FRACTIONS, None, ["é", 1], {"ü": [2.5]}], 3)
    return random.choice([{"enum": values}, {"const": values[0]}]), values[0]


def _array(random, depth):
    if random.random() < 0.3:
        schema = {"type": "array", "items": {"enum": _TEXTS}, "uniqueItems": True}
        return schema, random.sample(_TEXTS, random.randint(0, 4))
    (first, head), (rest, item) = instance(random, depth), instance(random, depth)
    items = [head, item, item][: random.randint(0, 3)]
    counts = random.choice([{}, {"minItems": len(items), "maxItems": len(items) + 1}])
    return {"type": "array", "prefixItems": [first], "items": rest, **counts}, items


def _union(random, depth):
    (schema, value), (other, _) = instance(random, depth), instance(random, depth)
    return {"anyOf": random.sample([schema, other, {"type": "null"}], 3)}, value


def _mapping(random, depth):
    schema, value = instance(random, depth)
    keywords = [{"additionalProperties": schema}, {"patternProperties": {".": schema}}, {}]
    keys = random.sample(_KEYS, random.randint(0, 2))
    return {"type": "object", **random.choice(keywords)}, dict.fromkeys(keys, value)
