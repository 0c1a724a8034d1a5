"""Warn of `TOKENWIRE_*` variables that nothing reads, which are most likely misspelled."""

import logging
import os
from difflib import get_close_matches

import click

log = logging.getLogger(__name__)

_PREFIX = "TOKENWIRE_"
_READ_BY_ENGINES = ("TOKENWIRE_CXXFLAGS", "TOKENWIRE_VLLM_PARENT_WATCH")


def warn_of_unknown_variables(context: click.Context) -> None:
    """Name each variable but never its value, which may be a secret."""
    clients = getattr(context.find_root().command, "commands", {}).values()
    options = (option for command in (context.command, *clients) for option in command.params)
    known = {*_READ_BY_ENGINES, *(str(option.envvar) for option in options if option.envvar)}
    # The common prefix would make any two names look alike.
    endings = [name.removeprefix(_PREFIX) for name in known]
    injected = _kubernetes_prefixes()
    for name in sorted(os.environ.keys() - known):
        if name.startswith(_PREFIX) and not name.startswith(injected):
            close = get_close_matches(name.removeprefix(_PREFIX).upper(), endings, n=1)
            hint = f"did you mean {_PREFIX}{close[0]}?" if close else "see `tokenwire serve --help`"
            log.warning("%s is not a setting, and is ignored; %s", name, hint)


def _kubernetes_prefixes() -> tuple[str, ...]:
    """Kubernetes gives a pod `NAME_SERVICE_*` and `NAME_PORT*` for each Service beside it."""
    host = "_SERVICE_HOST"
    services = [name.removesuffix(host) for name in os.environ if name.endswith(host)]
    return tuple(service + kind for service in services for kind in ("_SERVICE_", "_PORT"))
