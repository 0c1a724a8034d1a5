"""The environment: misspelled or empty `TOKENWIRE_*` variables, and libraries' defaults."""

import logging
import os
import re
from collections.abc import Iterable
from difflib import get_close_matches

import click
from click.core import ParameterSource

from tokenwire_server.core.errors import StartupError

log = logging.getLogger(__name__)

_PREFIX = "TOKENWIRE_"
_READ_BY_ENGINES = ("TOKENWIRE_ISA", "TOKENWIRE_VLLM_PARENT_WATCH")
# If one of these were lost, the server could be more open than its operator thinks.
_SECURITY = (
    *("TOKENWIRE_TOKEN_FILE", "TOKENWIRE_TENANTS", "TOKENWIRE_TENANT_HEADER"),
    *("TOKENWIRE_TLS_CERT", "TOKENWIRE_TLS_KEY", "TOKENWIRE_TLS_CLIENT_CA"),
    *("TOKENWIRE_ALLOW_ANONYMOUS", "TOKENWIRE_SOCKET_MODE"),
)
# An operator may set one of these in place of the server's settings that it maps to.
_CLIENT_VARIABLES = {
    "TOKENWIRE_TOKEN": ("token_file", "tenants"),
    "TOKENWIRE_TLS": ("tls_cert",),
    "TOKENWIRE_CA_CERT": ("tls_cert",),
}
# Other servers' names for such settings are too far from ours to count as misspellings.
_SECURITY_WORDS = re.compile(
    r"^TOKENS?(_|$)|(API|ACCESS)_?TOKEN|TLS|SSL|CERT|TENANT|AUTH|BEARER|SECRET|PASSWORD|ANONYM"
    r"|(^|_|API)KEY(S|FILE)?(_|$)|(^|_)CA(_|$)"
)


def turn_off_usage_reports() -> None:
    """Keep libraries from reporting to their makers. This must come before they are imported."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def check_variables(context: click.Context) -> None:
    """Refuse a security setting that would be lost, and warn of any other unknown variable.

    A message names the variable but never its value, which may be a secret.
    """
    _refuse_empty_values(context)
    for name, settings in _CLIENT_VARIABLES.items():
        if os.environ.get(name) and not any(map(context.params.get, settings)):
            instead = _PREFIX + settings[0].upper()
            log.warning("%s is only for clients, and guards nothing here; see %s", name, instead)
    clients = getattr(context.find_root().command, "commands", {}).values()
    options = (option for command in (context.command, *clients) for option in command.params)
    known = {*_READ_BY_ENGINES, *(str(option.envvar) for option in options if option.envvar)}
    injected = _kubernetes_prefixes()
    for name in sorted(os.environ.keys() - known):
        if not name.startswith(injected) and (ending := _after_prefix(name)):
            meant = _closest(ending, known)
            if meant in _SECURITY or _SECURITY_WORDS.search(ending):
                meant = _closest(ending, _SECURITY)
                hint = f"did you mean {meant}?" if meant else f"use {', '.join(_SECURITY)}"
                raise StartupError(f"{name} is not a setting, and would guard nothing; {hint}")
            hint = f"did you mean {meant}?" if meant else "see `tokenwire serve --help`"
            log.warning("%s is not a setting, and is ignored; %s", name, hint)


def _refuse_empty_values(context: click.Context) -> None:
    """Click takes an empty variable for one that is not set."""
    for option in context.command.params:
        if option.name and (variable := str(option.envvar)) in _SECURITY:
            if context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE:
                name, value = option.opts[0], context.params[option.name]
            else:
                name, value = variable, os.environ.get(variable)
            if isinstance(value, str) and not value.strip():
                raise StartupError(f"{name} is empty; give it a value, or leave it out")


def _after_prefix(name: str) -> str | None:
    """Return what follows our prefix, in any case, with any separators, or with a slip in it."""
    words = re.findall(r"[A-Z0-9]+", name.upper())
    if (joined := "_".join(words)).startswith("TOKENWIRE"):
        return joined.removeprefix("TOKENWIRE").lstrip("_")
    for count in (1, 2):
        if get_close_matches("".join(words[:count]), ["TOKENWIRE"], cutoff=0.85):
            return "_".join(words[count:])
    return None


def _closest(ending: str, names: Iterable[str]) -> str | None:
    # The common prefix would make any two names look alike.
    close = get_close_matches(ending, [name.removeprefix(_PREFIX) for name in names], n=1)
    return _PREFIX + close[0] if close else None


def _kubernetes_prefixes() -> tuple[str, ...]:
    """Kubernetes gives a pod `NAME_SERVICE_*` and `NAME_PORT*` for each Service beside it."""
    host = "_SERVICE_HOST"
    services = [name.removesuffix(host) for name in os.environ if name.endswith(host)]
    return tuple(service + kind for service in services for kind in ("_SERVICE_", "_PORT"))
