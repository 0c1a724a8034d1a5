"""`make run`: start a server, stream one answer from it, and serve until Ctrl-C."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import termios
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenwire import Client, TokenwireError
from tokenwire_backends.errors import LoadError, NeedsLlamaCpp
from tokenwire_backends.loading.sources import is_gguf
from tokenwire_backends.registry import create_backend
from tokenwire_server.app.command import serve
from tokenwire_server.core.errors import StartupError
from tokenwire_server.settings import Settings
from tools.ports import free_port
from tools.workspace import has_nvidia_gpu, say

_QUESTION = "In two sentences: why is the sky blue?"
_STORY = "Once upon a time"
_GRPC_PORT, _HTTP_PORT = 50051, 8000
# With one of these, the user has chosen how the weights are held.
_WEIGHT_FLAGS = ("--backend", "--dtype", "--max-memory", "--quantize")
_FOR_GGUF = ("auto", "transformers", "llama-cpp")


def main(model: str, *flags: str) -> int:
    tokenwire = os.path.relpath(Path(sys.executable).with_name("tokenwire"))
    target = f"127.0.0.1:{_port(_GRPC_PORT)}"
    say(f"Starting {model}" + ("" if Path(model).exists() else " (a first download takes minutes)"))
    # The flags may not be valid, and the server then says so.
    given = serve.make_context("serve", [model, *flags], resilient_parsing=True).params
    try:
        is_file = given["backend"] in _FOR_GGUF and is_gguf(model, given["revision"])
        lacks_llama_cpp = is_file and not find_spec("llama_cpp") and _needs_llama_cpp(given)
    except (LoadError, StartupError) as error:
        sys.exit(f"Error: {error}")
    if lacks_llama_cpp and subprocess.call(
        [sys.executable, "-m", "tools.environment", "llama-cpp"]
    ):
        return 1
    if given["backend"] == "auto" and not is_file and _suits_int8(flags):
        say("Quantizing it to int8; ARGS='--dtype float32' serves it as it is")
        flags = (*flags, "--quantize=int8")
    if not (http := next(iter(given["http_listen"] or ()), None)):
        http = f"127.0.0.1:{_port(_HTTP_PORT)}"
        flags = (*flags, f"--http-listen={http}")
    # The server's log passes through here, so that it cannot break into the answer. A terminal of
    # its own keeps its progress bars, and a process group of its own makes Ctrl-C reach it once.
    log, server_side = os.openpty()
    termios.tcsetwinsize(server_side, (24, shutil.get_terminal_size().columns))
    server = subprocess.Popen(
        [tokenwire, "serve", model, "--listen", target, *flags],
        stderr=server_side,
        process_group=0,
    )
    os.close(server_side)
    screen = threading.Lock()
    relay = threading.Thread(target=_relay, args=(log, screen), daemon=True)
    relay.start()
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, lambda *_: server.terminate())
    try:
        with Client(target) as client:
            while server.poll() is None and not _is_ready(client):
                time.sleep(0.2)
            if server.poll() is None:
                with screen:
                    command = _show_answer(client)
                    curl = _curl(http, command[0])
                    if not target.endswith(f":{_GRPC_PORT}"):
                        command += ["--target", target]
                    say(f"Serving on {target} until Ctrl-C. In another terminal, try:")
                    lines = filter(None, ([tokenwire, *command], curl))
                    print(*(f"\n    {shlex.join(line)}\n" for line in lines), sep="", flush=True)
        return server.wait()
    finally:
        server.terminate()
        relay.join(timeout=5)


def _needs_llama_cpp(given: dict[str, Any]) -> bool:
    """llama.cpp takes a compiler and minutes to install, so it waits for a file that needs it."""
    if given["backend"] != "auto":
        return bool(given["backend"] == "llama-cpp")
    try:
        create_backend("transformers", Settings.from_flags(**given).load_options())
    except NeedsLlamaCpp:
        return True
    return has_nvidia_gpu() and not given["device"]


def _suits_int8(flags: tuple[str, ...]) -> bool:
    on_cpu = not has_nvidia_gpu() or "--device cpu" in " ".join(flags).replace("=", " ")
    return on_cpu and not any(f.startswith(_WEIGHT_FLAGS) for f in flags)


def _relay(log: int, screen: threading.Lock) -> None:
    with suppress(OSError):  # Linux raises this when the other side has closed.
        while data := os.read(log, 4096):
            with screen:
                os.write(sys.stderr.fileno(), data)


def _port(preferred: int) -> int:
    try:
        socket.create_server(("127.0.0.1", preferred)).close()
    except OSError:
        return free_port()
    return preferred


def _is_ready(client: Client) -> bool:
    with suppress(TokenwireError):
        return client.health(timeout=1)
    return False


def _show_answer(client: Client) -> list[str]:
    """Stream one answer, and return the arguments of a command that suits the model."""
    say(f"Asking: {_QUESTION}")
    try:
        can_chat = "chat" in client.get_model().capabilities
        for chunk in client.generate(
            None if can_chat else _QUESTION,
            messages=[{"role": "user", "content": _QUESTION}] if can_chat else None,
            temperature=0,
            max_tokens=120,
        ):
            print(chunk.text, end="\n" if chunk.finish_reason else "", flush=True)
    except TokenwireError as error:
        say(f"No answer: {error}")
        return ["info"]
    return ["chat"] if can_chat else ["generate", _STORY]


def _curl(address: str, command: str) -> list[str]:
    """Return the nearest to a `tokenwire` command, or nothing if only the log has the port."""
    curl = ["curl"]
    if address.startswith("unix:"):
        curl += ["--unix-socket", address.removeprefix("unix:").removeprefix("//")]
        address = "localhost"
    elif address.endswith(":0"):
        return []
    url = f"http://{address}".replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    if command == "info":
        return [*curl, f"{url}/v1/models"]
    requests: dict[str, tuple[str, dict[str, object]]] = {
        "chat": ("chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}),
        "generate": ("completions", {"prompt": _STORY}),
    }
    route, body = requests[command]
    data = json.dumps({**body, "max_tokens": 32})
    return [*curl, f"{url}/v1/{route}", "-H", "Content-Type: application/json", "-d", data]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
