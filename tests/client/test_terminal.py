"""The commands at a terminal, and in a pipe."""

import json
import os
import pty
import subprocess
from contextlib import contextmanager, suppress

import pytest

from tests.support.fleet import BARE
from tests.support.servers import TIMEOUT, TOKENWIRE, run_command

# These set the window's title, clear the screen with a C1 control, and overwrite the line.
CODES = "\x1b]0;owned\x07\x9b2J\x1b[31m\rred"
ESCAPED = r"\u001b]0;owned\u0007\u009b2J\u001b[31m\u000dred"


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def read(self, until=None):
        """Return what is printed until this text, or else until the command ends."""
        screen = b""
        with suppress(OSError):  # Linux reports the end as an error.
            while not (until and until.encode() in screen):
                if not (printed := os.read(self._descriptor, 4096)):
                    break
                screen += printed
        return screen.decode().replace("\r\n", "\n")


@contextmanager
def at_terminal(server, *arguments):
    ours, theirs = pty.openpty()
    command = [*TOKENWIRE, *arguments, "--target", server.target]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        try:
            yield Terminal(ours)
        finally:
            process.kill()
            os.close(ours)


def shown(server, *arguments):
    with at_terminal(server, *arguments) as terminal:
        return terminal.read()


def piped(server, *arguments):
    command = [*TOKENWIRE, *arguments, "--target", server.target]
    result = subprocess.run(command, capture_output=True, timeout=TIMEOUT, check=False)
    return result.stdout.decode(), result.stderr.decode()


def test_codes_in_an_answer_and_its_thinking_are_escaped_only_for_a_terminal(scripted):
    model, server = scripted(chat_template=BARE, settings={"reasoning_format": "think"})
    model.script("Go", f"<think>{CODES}</think>{CODES}\n\té", 2)
    assert piped(server, "generate", "--chat", "Go") == (f"{CODES}\n\té\n", CODES)
    screen = shown(server, "generate", "--chat", "Go")
    assert screen.replace("\x1b[2m", "").replace("\x1b[0m", "") == f"{ESCAPED * 2}\n\té\n"


def test_codes_in_an_error_and_in_info_are_escaped_only_for_a_terminal(scripted):
    template = "{{ raise_exception(messages[0].content) }}"
    _, server = scripted(chat_template=template, settings={"served_name": CODES})
    assert CODES in piped(server, "generate", "--chat", CODES)[1]
    assert ESCAPED in shown(server, "generate", "--chat", CODES)
    assert f"model: {ESCAPED}\n" in shown(server, "info")
    as_json = shown(server, "info", "--json")
    assert (as_json.isascii(), json.loads(as_json)["model"]) == (True, CODES)


@pytest.mark.parametrize("ending", ["", "\r"], ids=["then Enter", "with its last newline"])
def test_a_pasted_paragraph_is_one_turn(scripted, ending):
    model, server = scripted(chat_template=BARE)
    model.script("One\n\n  two\nthree", "Whole", 2)
    with at_terminal(server, "chat", "--max-tokens=4") as terminal:
        terminal.read(until="> ")
        terminal.type(f"One\r\r  two\rthree{ending}")
        if not ending:
            terminal.read(until="three")
            terminal.type("\r")
        assert "Whole\n" in terminal.read(until="> ")


def test_commands_are_not_sent_to_the_model(scripted):
    model, server = scripted(chat_template=BARE)
    model.script("/etc/hosts", "A file", 2)
    typed = "/help\n/claer\n/etc/hosts\n/exit\nUnasked\n"
    result = run_command("chat", "--max-tokens=4", "--target", server.target, stdin=typed)
    assert (result.returncode, result.stdout) == (1, "A file\n")
    assert "/clear       forgets the conversation" in result.stderr
    assert "Error: /claer is not a command" in result.stderr
