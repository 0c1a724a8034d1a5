"""Print what a package exports, as the traits of each name that a caller may rely on."""

import dataclasses
import inspect
import json
import sys
from importlib import import_module
from typing import is_typeddict

_PROTOCOLS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def of_function(function):
    """List a function's traits. A caller must supply each trait that begins with `needs`."""
    yield "is awaited" if inspect.iscoroutinefunction(function) else "is called"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        name, kind = parameter.name, parameter.kind
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"takes {kind.description} arguments"
            continue
        if kind != parameter.KEYWORD_ONLY:
            yield f"takes {name} at {place}"
        if kind != parameter.POSITIONAL_ONLY:
            yield f"takes {name} by name"
        default = parameter.default
        yield f"needs {name}" if default is parameter.empty else f"{name} defaults to {default!r}"


def of_class(kind):
    if is_typeddict(kind):
        yield from (f"has the key {key}" for key in kind.__annotations__)
        yield from (f"needs {key}" for key in kind.__required_keys__)
        return
    yield from (f"is a {base.__name__}" for base in kind.__mro__ if issubclass(base, Exception))
    if dataclasses.is_dataclass(kind):
        yield "is frozen" if kind.__dataclass_params__.frozen else "is mutable"
        for field in dataclasses.fields(kind):
            yield f"has the field {field.name}"
            if field.default_factory is not dataclasses.MISSING:
                yield f"{field.name} defaults to {field.default_factory()!r}"


def describe(name, value):
    if inspect.isclass(value):
        yield name, list(of_class(value))
        for member, item in inspect.getmembers(value):
            if member in _PROTOCOLS or not member.startswith("_"):
                is_function = inspect.isfunction(item) or inspect.ismethod(item)
                yield f"{name}.{member}", list(of_function(item)) if is_function else []
    elif callable(value):
        yield name, list(of_function(value))
    elif hasattr(value, "items"):
        yield name, [f"{key} is {item}" for key, item in value.items()]
    else:
        # A set may not even grow: a plug-in that claims `TOKEN_CAPABILITIES` would claim more.
        yield name, [f"is {sorted(value) if isinstance(value, frozenset) else value!r}"]


package = import_module(sys.argv[1])
described = (pair for name in package.__all__ for pair in describe(name, getattr(package, name)))
print(json.dumps(dict(described)))
