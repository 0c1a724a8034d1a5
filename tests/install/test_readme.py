"""The README's snippets, with only the model and the port changed."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests.support import extraction
from tests.support.reference import user
from tests.support.servers import TIMEOUT, run_command
from tests.support.snippets import commands, snippets
from tokenwire import Client
from tools.artifacts import gguf_model, hub_model
from tools.demo import _QUESTION
from tools.workspace import ROOT


def paste_curl_line(output):
    """Run the line that `make run` prints, and return all that it has shown and curl's reply."""
    shown = ""
    for line in output:
        shown += line
        if line.startswith("    curl "):
            pasted = run_command("-c", line, command=["sh"], env={"no_proxy": "*"})
            return shown, json.loads(pasted.stdout)
    raise AssertionError(f"there is no curl line in {shown!r}")


def test_each_command_has_a_test():
    """`docker` is in `tests/image`, `grpcurl` in `tests/polyglot`, and `make test` in `.ci/run`."""
    starts = [" ".join(command.split()[:2]) for command in commands("README.md")]
    assert starts == [
        *("make run", "make test", "curl -N"),
        *("docker build", "mkdir -p", "docker run", "grpcurl -plaintext"),
    ]


@pytest.mark.parametrize(
    ("model", "weights"),
    [(hub_model, ("int8", "compiled")), (lambda: gguf_model("f32"), ("F32", "compiled"))],
    ids=["hub", "gguf"],
)
def test_make_run_serves_the_python_snippet_a_chat_and_curl(model, weights, reference):
    [line], [program] = commands("README.md", "make run"), snippets("README.md", "python")
    [curl] = commands("README.md", "curl")
    asked = [(reference.ids(user(_QUESTION)), 120), (reference.ids("Once upon a time"), 64)]
    # Drop what an outer make would pass down, such as pytest's arguments.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    with subprocess.Popen(
        ["sh", "-c", f"exec {line}"],
        cwd=ROOT,
        env=variables | {"MODEL": str(model()), "ARGS": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as make:
        try:
            serving = filter(None, (re.search(r"Serving on (\S+)", text) for text in make.stderr))
            target = next(serving)[1]
            program = program.replace("localhost:50051", target)
            printed = run_command("-c", program, command=[sys.executable]).stdout
            chat = run_command("chat", "--target", target, "--max-tokens=4", stdin="Hi\n")
            shown, reply = paste_curl_line(make.stdout)
            curl = curl.replace("localhost:8000", re.search(r"curl http://([^/]+)", shown)[1])
            events = run_command("-c", curl, command=["sh"], env={"no_proxy": "*"}).stdout.split()
            with Client(target) as client:
                url = re.search(r"curl (http://[^/]+)", shown)[1]
                extracted = extraction.over_grpc_and_http(client, SimpleNamespace(url=url))
                served = client.get_model()
                answers = [
                    client.complete(tokens=ids, temperature=0, max_tokens=n) for ids, n in asked
                ]
        finally:
            os.killpg(make.pid, signal.SIGINT)
            _, log = make.communicate(timeout=TIMEOUT)
    assert (served.quantization, served.execution_path) == weights
    for (ids, limit), answer in zip(asked, answers, strict=True):
        if served.quantization == "int8":
            reference.assert_nearly_greedy(ids, answer.token_ids)
        else:
            reference.assert_greedy(ids, answer.token_ids, limit)
    assert extracted == extraction.RIGHT * 2
    assert reference.text(answers[0].token_ids) in shown
    assert printed == reference.text(answers[1].token_ids)
    assert (chat.returncode, bool(chat.stdout.strip())) == (0, True)
    assert reply["choices"][0]["message"]["content"]
    assert (events[0], events[-1]) == ("data:", "[DONE]")
    assert "draining" in log


@pytest.mark.parametrize("own_address", [False, True], ids=["port taken", "own socket"])
def test_make_run_fits_its_curl_line_to_the_model_and_the_address(own_address, socket_path):
    """A yield loop starts at once, and with no template it cannot chat."""
    loop = ("tests.support.loops:echo", "--backend=python", "--loop-text=delta")
    flags = [f"--http-listen=unix:{socket_path}"] * own_address
    with socket.socket() as squatter:
        with suppress(OSError):  # Then something else has the port.
            squatter.bind(("127.0.0.1", 8000))
            squatter.listen()
        with subprocess.Popen(
            [sys.executable, "-m", "tools.demo", *loop, *flags],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as demo:
            try:
                shown, reply = paste_curl_line(demo.stdout)
            finally:
                demo.terminate()
                _, log = demo.communicate(timeout=TIMEOUT)
    assert reply["choices"][0]["text"] == "Once upon a time"
    assert (str(socket_path) in shown, log.count("HTTP on ")) == (own_address, 1)
