"""The one interpreter of JSON Schema.

`dialects` rewrites a caller's schema in one draft, and that is what the validator gets. `builder`
turns it into the typed graph of `graph`, from which `formats` writes each grammar and learns each
argument's type. The validator has the last word, so the graph may allow more than the schema does.
"""
