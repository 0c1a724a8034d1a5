"""A container's variables on a real server, with its model and addresses moved to this machine."""

from tests.support.servers import ServerProcess
from tokenwire_server.app.command import serve
from tools.artifacts import gguf_model

# The server's last steps, after the drain, may take this long.
CLOSING_SECONDS = 10


def replica(variables, listen="127.0.0.1:0"):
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
    return ServerProcess(env=given | {k: local[k] for k in local.keys() & given}, listen=listen)


def seconds_to_stop(variables):
    delay = float(variables.get("TOKENWIRE_DRAIN_DELAY", 0))
    return delay + float(variables["TOKENWIRE_DRAIN_SECONDS"]) + CLOSING_SECONDS
