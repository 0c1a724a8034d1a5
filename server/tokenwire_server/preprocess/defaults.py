"""An unset option takes the operator's default, else the model's own, else the neutral value."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenwire_backends import Capability, ModelInfo
from tokenwire_server.core.errors import CallError, StartupError
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import Defaults, Request, given
from tokenwire_server.preprocess.validation import check_options, check_stop_sequences

NEUTRAL: Mapping[str, Mapping[str, float]] = {
    "sampling": {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
    | {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
    "stopping": {"min_tokens": 0, "suppress_eos": False},
    "output": {"echo": False, "keep_special_tokens": False, "min_chunk_tokens": 1},
}
_INTEGERS = ("top_k", "seed", "max_tokens", "min_tokens")


def overlay(below: Defaults, above: Mapping[str, Any]) -> Defaults:
    """Lay fields, as `given` returns them, over others. A list or a map replaces the one below."""
    sections = {s: replace(getattr(below, s), **above[s]) for s in NEUTRAL if s in above}
    return replace(below, **{**above, **sections})


def defaults_in_force(operator: Defaults, info: ModelInfo) -> Defaults:
    """On a text backend, what nobody set stays unset, so that a yield loop's own defaults hold."""
    chosen = given(operator)
    defaults = overlay(Defaults(), NEUTRAL if Capability.TOKEN_IDS in info.capabilities else {})
    defaults = overlay(defaults, chosen)
    for section, own in (
        ("sampling", info.sampling_defaults),
        ("stopping", info.stopping_defaults),
    ):
        for name in sorted(own.keys() - chosen.get(section, {}).keys()):
            try:
                defaults = overlay(defaults, {section: {name: _as_option(name, own[name])}})
                check_options(defaults)
            except (CallError, TypeError, ValueError) as error:
                what = f"the model's default {name}={own[name]!r} cannot be used ({error})"
                raise StartupError(f"{what}; set --default {name}=VALUE") from error
    stops = tuple(dict.fromkeys((*operator.added_stop_sequences, *info.stop_sequences)))
    try:
        check_stop_sequences("stop_strings", stops)
    except CallError as error:
        raise StartupError(f"the model's {error}") from error
    return replace(defaults, added_stop_sequences=stops)


def _as_option(name: str, value: Any) -> float:
    number = float(value)
    if name not in _INTEGERS:
        return number
    if name == "top_k":
        number = max(number, 0.0)  # vLLM and llama.cpp turn it off with -1.
    if not (number.is_integer() and 0 <= number < 2**31):
        raise ValueError("it is not a count")
    return int(number)


def defaults_for(request: Request, model: ServedModel) -> Defaults:
    """Return the defaults in force, less those of the model's own that would spoil this answer."""
    defaults, operator = model.defaults, model.operator_defaults
    # Beside strict tools there may be free text, and a stop sequence cuts only that.
    if request.constraint or (request.chat and request.chat.must_call):
        defaults = replace(defaults, added_stop_sequences=operator.added_stop_sequences)
    if request.unlimited:
        defaults = overlay(defaults, {"stopping": {"max_tokens": operator.stopping.max_tokens}})
    return defaults


def with_defaults(request: Request, defaults: Defaults, max_tokens_cap: int | None) -> Defaults:
    """Return the request's options with every unset field filled in, and `max_tokens` capped."""
    own = {section: given(getattr(request, section)) for section in NEUTRAL}
    stopping = own["stopping"]
    if request.constrained:
        # The constraint decides where the answer ends, whatever the operator's defaults say.
        stopping |= {"min_tokens": 0, "suppress_eos": False}
    wanted = request.stopping.max_tokens
    if not wanted and defaults.stopping.max_tokens:
        # A default must not cut an answer short of the caller's own minimum.
        wanted = max(defaults.stopping.max_tokens, stopping.get("min_tokens", 0))
    stopping["max_tokens"] = min(filter(None, (wanted, max_tokens_cap)), default=None)
    return overlay(defaults, own)
