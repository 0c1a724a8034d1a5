"""A command says when an answer or a prompt is not whole, even to a pipe."""

import pytest

from tests.support.servers import run_command

END = 2
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


@pytest.fixture
def serve(scripted):
    def start(**options):
        model, server = scripted(context_length=32, **options)
        return model, lambda *line, **more: run_command(*line, "--target", server.target, **more)

    return start


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_an_answer_that_fills_the_context_is_printed_and_fails(serve, command):
    _, run = serve(chat_template="{{ messages[0].content }}")
    result = run(command, stdin="Go")
    assert (result.returncode, result.stdout) == (1, "a" * 31 + "\n")
    assert result.stderr.endswith("Error: the answer was cut short, because the context is full\n")


def test_only_a_limit_that_the_script_did_not_set_is_reported(serve):
    _, run = serve(settings={"max_tokens": 4})
    capped, asked = run("generate", "Go", "--max-tokens=9"), run("generate", "Go", "--max-tokens=3")
    assert (capped.stdout, capped.stderr) == ("aaaa\n", "[cut short at the server's token limit]\n")
    assert (asked.stdout, asked.stderr) == ("aaa\n", "")
    assert capped.returncode == asked.returncode == 0


def test_a_chat_says_when_it_forgets_its_start(serve):
    _, run = serve(chat_template=TEMPLATE)
    turn = "one two three four five six seven eight nine ten\n"
    short, long = (run("chat", "--max-tokens=1", stdin=turn * turns) for turns in (2, 3))
    assert "left out" not in short.stderr
    # The first question and its answer go, each with its newline.
    assert long.stderr.endswith("[the context is full: the oldest 13 tokens are left out]\n")
    assert (long.returncode, long.stdout) == (0, "a\n" * 3)


@pytest.mark.parametrize("template", [TEMPLATE, None], ids=["chat model", "base model"])
def test_an_empty_answer_to_a_raw_prompt_is_explained(serve, template):
    model, run = serve(chat_template=template)
    model.script("Why?", "\n", END)
    model.script("Say", " this", END)
    for flags in ((), ("--echo",)):
        said = run("generate", "Why?", *flags).stderr
        assert ("added nothing" in said, "--chat" in said) == (True, bool(template))
    assert run("generate", "Say").stderr == ""
