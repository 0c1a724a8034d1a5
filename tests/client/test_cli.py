"""The client commands, as processes."""

import json
import signal
import subprocess

import pytest

from tests.support.reference import user
from tests.support.servers import TIMEOUT, TOKENWIRE, run_command
from tokenwire.cli.load import percentiles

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
        assert chat.wait(TIMEOUT) == 0


def heed_interrupts():
    """Restore SIGINT, which a shell's background jobs and their children ignore."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_the_constraints(tokenwire, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_bytes('\ufeff{\r\n"const": {"größe": 1}\r\n}'.encode())
    assert json.loads(tokenwire("generate", "a", "--json-schema", schema).stdout) == {"größe": 1}
    assert tokenwire("generate", "a", "--regex", "x{3}").stdout == "xxx\n"
    assert tokenwire("generate", "a", "--choice=yes", "--choice=no").stdout in ("yes\n", "no\n")
    cut = tokenwire("generate", "a", "--json-schema", schema, "--max-tokens=1")
    assert (cut.returncode, "MAX_TOKENS" in cut.stderr) == (1, True)


CHAT = [{"role": "system", "content": "Sei kurz, schön."}, *user("Hi")]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(CHAT, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps({"messages": CHAT}, ensure_ascii=False).encode("utf-16"),
        "\r\n\r\n".join(map(json.dumps, CHAT)).encode(),
    ],
    ids=["list", "object", "lines"],
)
def test_a_file_of_messages_as_people_save_it(tokenwire, reference, tmp_path, content):
    (file := tmp_path / "chat.json").write_bytes(content)
    result = tokenwire("generate", "--messages", file, "--echo", "--max-tokens=1", "And?")
    rendered = reference.tokenizer.apply_chat_template([*CHAT, *user("And?")], tokenize=False)
    assert result.stdout.startswith(rendered)


@pytest.mark.parametrize(
    ("flag", "content", "complaint"),
    [
        ("--messages", b'[{"role": "user"},\n\n {"role": "bot"}]', "line 3: 'bot' is not one of"),
        ("--messages", b'{"role": "user"}\n{"role": "user", "content": [1]}', "line 2: content"),
        ("--messages", b'[{"role": "user"},\n]', "not JSON"),
        ("--messages", b'\n{"role": "user", "content": "\xe9"}', "line 2 is not UTF-8"),
        ("--messages", b'{"messages": [], "seed": 1}', "only messages, not seed"),
        ("--messages", b"", "holds no message"),
        ("--json-schema", b"{\r\n'type': 1}", "line 2, column 1"),
    ],
)
def test_a_mistake_in_a_file_names_its_line(tokenwire, tmp_path, flag, content, complaint):
    (file := tmp_path / "typed.json").write_bytes(content)
    result = tokenwire("generate", "a", flag, file)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(f"Error: {file}: ")
    assert complaint in line


@pytest.mark.parametrize("load", ["--concurrency=3", "--rate=50"])
def test_bench(tokenwire, load):
    arguments = ("bench", load, "--requests=5", "--max-tokens=4", "--prompt-words=3")
    figures = json.loads(tokenwire(*arguments, "--json").stdout)
    assert (figures["answered"], figures["output_tokens"], figures["failed"]) == (5, 20, {})
    for row in figures["milliseconds"].values():
        assert list(row) == ["p50", "p90", "p99", "max"]
        assert list(row.values()) == sorted(row.values())
    assert "first token" in tokenwire(*arguments).stdout
    refused = tokenwire("bench", load, "--requests=2", "--prompt-words=700")
    assert (refused.returncode, "INVALID_ARGUMENT" in refused.stderr) == (1, True)


def test_percentiles_are_by_nearest_rank():
    seconds = [number / 1000 for number in range(200, 0, -1)]
    assert percentiles(seconds) == {"p50": 100, "p90": 180, "p99": 198, "max": 200}
