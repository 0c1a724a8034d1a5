"""Tenants for a test's server."""

import json
from contextlib import ExitStack, contextmanager
from functools import cache

from tokenwire import Client


def token(name):
    return f"secret-of-{name}"


def write_tenants(path, **tenants):
    lines = []
    for name, settings in tenants.items():
        lines.append(f"[tenants.{name}]")
        lines += (
            f"{k} = {json.dumps(v)}" for k, v in {"tokens": [token(name)], **settings}.items()
        )
    path.write_text("\n".join(lines))
    return str(path)


def bearer(name):
    return {"authorization": f"Bearer {token(name)}"}


@contextmanager
def clients_of(server):
    """Give a function from a tenant's name to its client."""
    with ExitStack() as stack:
        yield cache(
            lambda name: stack.enter_context(
                Client(server.target, token=token(name), resume_attempts=0)
            )
        )
