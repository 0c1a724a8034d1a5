"""Parse command lines without running them, and print the value that each gives its parameter.

With no argument, it makes a line for every default, flag, variable, choice and bound.
Given a file of such lines, it parses those instead.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import click

from tokenwire.cli import main

ROOT = click.Context(main)


def samples(parameter):
    kind = parameter.type
    if isinstance(kind, click.Choice):
        return list(kind.choices)
    if isinstance(kind, click.IntRange | click.FloatRange):
        bounds = ((kind.min, kind.min_open), (kind.max, kind.max_open))
        return ["7", *(str(end) for end, is_open in bounds if end is not None and not is_open)]
    if isinstance(kind, click.File | click.Path):
        return [__file__]
    return {"integer": ["7"], "float": ["0.5"], "boolean": ["1", "0"]}.get(kind.name, ["a b"])


def uses(parameter):
    """Yield the arguments and the variables of each way to set a parameter."""
    values = samples(parameter)
    if isinstance(parameter, click.Argument):
        yield values[:1], {}
    else:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            if parameter.is_flag:
                yield [flag], {}
            else:
                yield from (([flag, v] * (1 + parameter.multiple), {}) for v in values)
    if parameter.envvar:
        lists = [json.dumps(values * 2)] if parameter.multiple else []
        yield from (([], {parameter.envvar: value}) for value in values + lists)


def spellings(parameter):
    return ["ARGUMENT"] if isinstance(parameter, click.Argument) else parameter.opts


def all_lines():
    for name in main.list_commands(ROOT):
        parameters = main.get_command(ROOT, name).params
        for parameter in parameters:
            others = (other for other in parameters if other.required and other is not parameter)
            needed = [argument for other in others for argument in next(uses(other))[0]]
            default = [] if parameter.required else [([], {})]
            for arguments, env in (*default, *uses(parameter)):
                yield [name, *needed, *arguments], env, spellings(parameter)[0]


def parse(line, env, spelling):
    name, *arguments = line
    if not (command := main.get_command(ROOT, name)):
        return "there is no such command"
    if not (parameter := next((p for p in command.params if spelling in spellings(p)), None)):
        return "there is no such parameter"
    try:
        with (
            mock.patch.dict(os.environ, env, clear=True),
            command.make_context(name, arguments) as context,
        ):
            return {"value": context.params[parameter.name]}
    except click.UsageError as error:
        return error.format_message()


lines = json.loads(Path(sys.argv[1]).read_text()) if sys.argv[1:] else list(all_lines())
parsed = {"lines": lines, "outcomes": [parse(*line) for line in lines]}
# A value that JSON lacks is an open file, or the bytes that were read from one.
print(json.dumps(parsed, default=lambda file: len(file) if isinstance(file, bytes) else file.name))
