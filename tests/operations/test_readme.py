"""The README's snippets, with only the model and the port changed, and the manual's links."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.reference import user
from tests.support.servers import TIMEOUT, run_command
from tests.support.snippets import commands, snippets
from tokenwire import Client
from tools.artifacts import gguf_model, hub_model
from tools.demo import _QUESTION
from tools.workspace import ROOT


def test_each_command_has_a_test():
    """`docker` is in `tests/image`, `grpcurl` in `tests/polyglot`, and `make test` is this run."""
    starts = [" ".join(command.split()[:2]) for command in commands("README.md")]
    assert starts == ["make run", "make test", "docker build", "docker run", "grpcurl -plaintext"]


@pytest.mark.parametrize(
    ("model", "weights"),
    [(hub_model, ("int8", "compiled")), (lambda: gguf_model("f32"), ("F32", ""))],
    ids=["hub", "gguf"],
)
def test_make_run_serves_the_python_snippet_and_a_chat(model, weights, reference):
    [line], [program] = commands("README.md", "make run"), snippets("README.md", "python")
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
            with Client(target) as client:
                served = client.get_model()
                answers = [
                    client.complete(tokens=ids, temperature=0, max_tokens=n) for ids, n in asked
                ]
        finally:
            os.killpg(make.pid, signal.SIGINT)
            shown, log = make.communicate(timeout=TIMEOUT)
    assert (served.quantization, served.execution_path) == weights
    for (ids, limit), answer in zip(asked, answers, strict=True):
        if served.quantization == "int8":
            reference.assert_nearly_greedy(ids, answer.token_ids)
        else:
            reference.assert_greedy(ids, answer.token_ids, limit)
    assert reference.text(answers[0].token_ids) in shown
    assert printed == reference.text(answers[1].token_ids)
    assert (chat.returncode, bool(chat.stdout.strip())) == (0, True)
    assert "draining" in log
