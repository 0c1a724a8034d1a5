"""What an unset field becomes: the operator's default, else the model's own, else neutral."""

import logging
from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.errors import CallError, StartupError
from tokenwire_server.request.validation import check_options, check_stop_sequences

log = logging.getLogger(__name__)

_SECTIONS: dict[str, Any] = {"sampling": pb.Sampling, "stopping": pb.Stopping, "output": pb.Output}
_SECTION_OF = {
    field: section
    for section, kind in _SECTIONS.items()
    for field in kind.DESCRIPTOR.fields_by_name
}
_NEUTRAL = pb.Defaults(
    sampling=pb.Sampling(
        temperature=1,
        top_p=1,
        top_k=0,
        min_p=0,
        repetition_penalty=1,
        frequency_penalty=0,
        presence_penalty=0,
    ),
    stopping=pb.Stopping(min_tokens=0, suppress_eos=False),
    output=pb.Output(echo=False, keep_special_tokens=False, min_chunk_tokens=1),
)


def operator_defaults(values: Mapping[str, Any], stops: tuple[str, ...]) -> pb.Defaults:
    """Read `--default` and `--stop`. This needs no model, so a typo is reported at once."""
    defaults = pb.Defaults(added_stop_sequences=stops)
    try:
        check_stop_sequences("--stop", stops)
    except CallError as error:
        raise StartupError(str(error)) from error
    for key, value in values.items():
        name = key.rpartition(".")[2]
        section = _SECTION_OF.get(name)
        if not section or key not in (name, f"{section}.{name}"):
            raise StartupError(f"--default {key}: no such field; use {', '.join(_SECTION_OF)}")
        try:
            json_format.ParseDict({section: {name: value}}, defaults)
        except json_format.ParseError as error:
            cause = str(error.__cause__ or error).rstrip(".")
            raise StartupError(f"--default {key}: {cause}") from error
    _check(defaults)
    return defaults


def defaults_in_force(
    operator: pb.Defaults, model: Mapping[str, float], vocab_size: float, *, neutral: bool
) -> pb.Defaults:
    """Without `neutral`, what nobody set stays unset, so that a yield loop's own defaults hold."""
    _check(operator, vocab_size)
    defaults = pb.Defaults()
    for name, value in model.items():
        try:
            default = json_format.ParseDict({"sampling": {name: value}}, pb.Defaults())
            check_options(default)
            defaults.MergeFrom(default)
        except (CallError, json_format.ParseError):
            log.warning("the model's default %s=%r is out of range and is not used", name, value)
    defaults.MergeFrom(operator)
    return on_neutral(defaults) if neutral else defaults


def beyond_neutral(defaults: pb.Defaults) -> pb.Defaults:
    """The defaults without the neutral ones, which `on_neutral` puts back."""
    lean = pb.Defaults()
    lean.CopyFrom(defaults)
    for section in _SECTIONS:
        values = getattr(lean, section)
        for field, neutral in getattr(_NEUTRAL, section).ListFields():
            if getattr(values, field.name) == neutral:
                values.ClearField(field.name)
    return lean


def on_neutral(lean: pb.Defaults) -> pb.Defaults:
    defaults = pb.Defaults()
    defaults.CopyFrom(_NEUTRAL)
    defaults.MergeFrom(lean)
    return defaults


def with_defaults(request: pb.GenerateRequest, defaults: pb.Defaults) -> pb.Defaults:
    """The request's options with every unset field filled in."""
    options = pb.Defaults()
    options.CopyFrom(defaults)
    for section in _SECTIONS:
        given, merged = getattr(request, section), getattr(options, section)
        # Merging alone would append the request's lists to the default ones.
        for field, _ in given.ListFields():
            merged.ClearField(field.name)
        merged.MergeFrom(given)
    return options


def _check(defaults: pb.Defaults, vocab_size: float = float("inf")) -> None:
    try:
        check_options(defaults, vocab_size)
    except CallError as error:
        raise StartupError(f"--default {error}") from error
