"""An unset option takes the operator's default, else the model's own, else the neutral value."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenwire_backends import Capability, ModelInfo
from tokenwire_server.core.errors import CallError
from tokenwire_server.core.types import Defaults, Request, given
from tokenwire_server.preprocess.validation import check_options

log = logging.getLogger(__name__)

NEUTRAL: Mapping[str, Mapping[str, float]] = {
    "sampling": {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
    | {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
    "stopping": {"min_tokens": 0, "suppress_eos": False},
    "output": {"echo": False, "keep_special_tokens": False, "min_chunk_tokens": 1},
}


def overlay(below: Defaults, above: Mapping[str, Any]) -> Defaults:
    """Lay fields, as `given` returns them, over others. A list or a map replaces the one below."""
    sections = {s: replace(getattr(below, s), **above[s]) for s in NEUTRAL if s in above}
    return replace(below, **{**above, **sections})


def defaults_in_force(operator: Defaults, info: ModelInfo) -> Defaults:
    """On a text backend, what nobody set stays unset, so that a yield loop's own defaults hold."""
    defaults = overlay(Defaults(), NEUTRAL if Capability.TOKEN_IDS in info.capabilities else {})
    for name, value in info.sampling_defaults.items():
        try:
            number = float(value)
            if name in ("top_k", "seed"):
                if not (number.is_integer() and 0 <= number < 2**31):
                    raise ValueError(name)
                number = int(number)
            check_options(candidate := overlay(defaults, {"sampling": {name: number}}))
            defaults = candidate
        except (CallError, TypeError, ValueError):
            log.warning("the model's default %s=%r is out of range and is not used", name, value)
    return overlay(defaults, given(operator))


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
