"""A release's clients and commands get from today's server what they get from their own."""

import json

import pytest


@pytest.fixture(scope="module")
def servers(real_servers):
    return real_servers("llama-cpp")


@pytest.fixture(scope="module")
def calls(release, servers):
    return [release.ask("calls.py", server.target) for server in servers]


@pytest.fixture
def outputs(release, servers):
    """Give what a released command prints against its own server, and against today's."""

    def run(*arguments, stdin="", status=0):
        results = [release.command(*arguments, "--target", s.target, stdin=stdin) for s in servers]
        assert [result.returncode for result in results] == [status, status], results
        return [result.stderr if status else result.stdout for result in results]

    return run


@pytest.mark.parametrize("client", ["Client", "AsyncClient"])
def test_a_released_client_gets_the_same_answers(calls, client):
    old, new = (dict(seen[client]) for seen in calls)
    assert all(old.values())
    assert new.pop("logprobs") == pytest.approx(old.pop("logprobs"), abs=1e-3)
    assert set(new.pop("capabilities")) >= set(old.pop("capabilities"))
    assert new == old


@pytest.mark.parametrize(
    "line",
    [
        "generate --temperature 0.8 --seed 7 --max-tokens 4",
        "generate --chat --temperature 0 --choice red --choice blue",
        "chat --temperature 0 --max-tokens 4",
        "tokenize --chat",
        "health",
    ],
)
def test_a_released_command_prints_the_same(outputs, line):
    old, new = outputs(*line.split(), stdin="Name a colour.\n")
    assert old.strip()
    assert new == old


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("info", ["model", "backend", "context_length", "template_hash"]),
        ("bench --requests 2 --prompt-words 2 --max-tokens 2", ["model", "failed"]),
    ],
)
def test_a_released_command_reports_the_same_facts(outputs, line, keys):
    old, new = map(json.loads, outputs(*line.split(), "--json"))
    assert new.keys() >= old.keys()
    assert [new[key] for key in keys] == [old[key] for key in keys]


def test_a_released_command_names_the_status_of_a_refusal(outputs):
    for complaint in outputs("generate", "Hi", "--top-p", 2, status=1):
        assert complaint.startswith("Error: INVALID_ARGUMENT: sampling.top_p")
