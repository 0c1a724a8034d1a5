"""The client commands, as processes."""

import json
import signal
import subprocess

import pytest

from tests.support.reference import user
from tests.support.servers import PATIENCE, TOKENWIRE, run_command

STORY = "Once upon a time"


@pytest.fixture
def tokenwire(server):
    return lambda *arguments, **options: run_command(
        *arguments, "--target", server.target, **options
    )


def test_generate_from_an_argument_and_from_standard_input(tokenwire, reference):
    expected = reference.text(reference.greedy(reference.ids(STORY), 8)) + "\n"
    options = ("--temperature=0", "--max-tokens=8")
    assert tokenwire("generate", STORY, *options).stdout == expected
    assert tokenwire("generate", *options, stdin=f"\ufeff{STORY}").stdout == expected


def test_generate_as_json(tokenwire, reference):
    result = tokenwire("generate", "--chat", "Hi", "--json", "--temperature=0", "--max-tokens=3")
    messages = [json.loads(line) for line in result.stdout.splitlines()]
    tokens = [token for message in messages for token in message["token_ids"]]
    assert tokens == reference.greedy(reference.ids(user("Hi")), 3)
    assert messages[-1]["finish_reason"] == "FINISH_REASON_MAX_TOKENS"


def test_tokenize_info_and_health(tokenwire, reference):
    chat = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    printed = tokenwire("tokenize", "--system", "Be brief.", "Hi").stdout
    assert list(map(int, printed.split())) == reference.ids(chat)
    assert "context_length: 640" in tokenwire("info").stdout
    assert json.loads(tokenwire("info", "--json").stdout)["backend"] == "llama-cpp"
    result = tokenwire("health")
    assert (result.returncode, result.stdout) == (0, "SERVING\n")


def test_errors_are_one_line(tokenwire, tmp_path):
    for result, complaint in [
        (tokenwire("generate", "a", "--top-p=2"), "INVALID_ARGUMENT: sampling.top_p"),
        (tokenwire("generate", "a", "--seed=-1"), "seed"),
        (run_command("health", "--target", f"unix:{tmp_path}/none"), "cannot reach a server"),
    ]:
        assert (result.returncode, result.stdout) == (1, "")
        [line] = result.stderr.splitlines()
        assert complaint in line


def test_chat_keeps_its_history_until_it_is_cleared(tokenwire, reference):
    def reply(chat):
        return reference.text(reference.greedy(reference.ids(chat), 12))

    first, second = user("My name is Ada."), user("What is my name?")
    history = [*first, {"role": "assistant", "content": reply(first)}, *second]
    typed = "My name is Ada.\n\nWhat is my name?\n/clear\nWhat is my name?\n"
    result = tokenwire("chat", "--temperature=0", "--max-tokens=12", stdin=typed)
    assert result.stdout == f"{reply(first)}\n{reply(history)}\n{reply(second)}\n"
    assert result.returncode == 0


def test_ctrl_c_stops_the_answer_and_not_the_chat(server):
    command = [*TOKENWIRE, "chat", "--target", server.target, "--min-tokens=400", "--seed=777"]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes, bufsize=0, preexec_fn=heed_interrupts) as chat:
        for answers in (1, 2):
            chat.stdin.write(b"Hi\n")
            assert chat.stdout.read(1)
            chat.send_signal(signal.SIGINT)
            server.wait_for_log(f"(?s)(.*?status=CANCELLED[^\n]* seed=777\n){{{answers}}}")
            chat.stdout.read(2**16)
        chat.stdin.close()
        assert chat.wait(PATIENCE) == 0


def heed_interrupts():
    """A shell starts background jobs with SIGINT ignored, and children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
