"""A container's variables on a real server, with its model and addresses moved to this machine."""

import tempfile
from contextlib import contextmanager

from tests.support.servers import ServerProcess
from tokenwire import Client
from tokenwire_server.app.command import serve
from tools.artifacts import gguf_model

# The server's last steps, after the drain, may take this long.
CLOSING_SECONDS = 10
TOKEN = "a-test-token"


@contextmanager
def replica(variables, listen="127.0.0.1:0"):
    """Give the server, whose `client` has the token and whose `stranger` has none."""
    known = {parameter.envvar for parameter in serve.params} | {"TOKENWIRE_TARGET"}
    assert {name for name in variables if name.startswith("TOKENWIRE_")} <= known
    local = {
        "TOKENWIRE_MODEL": str(gguf_model("f32")),
        "TOKENWIRE_METRICS_LISTEN": "127.0.0.1:0",
        "TOKENWIRE_DRAIN_DELAY": "0",
    }
    if not variables["TOKENWIRE_HTTP_LISTEN"].startswith("unix:"):
        local["TOKENWIRE_HTTP_LISTEN"] = "127.0.0.1:0"
    given = {name: value for name, value in variables.items() if value is not None}
    with tempfile.NamedTemporaryFile("w") as tokens:
        print(TOKEN, file=tokens, flush=True)
        local["TOKENWIRE_TOKEN_FILE"] = tokens.name
        env = given | {name: local[name] for name in local.keys() & given}
        with ServerProcess(env=env, listen=listen) as server, server.client as server.stranger:
            server.client = Client(server.target, token=TOKEN)
            yield server


def seconds_to_stop(variables):
    delay = float(variables.get("TOKENWIRE_DRAIN_DELAY", 0))
    return delay + float(variables["TOKENWIRE_DRAIN_SECONDS"]) + CLOSING_SECONDS
