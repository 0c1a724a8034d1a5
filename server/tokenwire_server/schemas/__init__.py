"""Hold an answer to a JSON Schema: by a grammar as it is written, and by a validator at its end.

`dialects` rewrites a caller's schema in one draft, and that is what the validator gets. `enforced`
derives from it what llguidance can compile. Only the validator's verdict is a promise, so the
grammar may leave out what it cannot express. `schema.Schema` holds both.
"""
