"""A backend in another package gets the batch loop through exported names alone."""

import re
from concurrent.futures import ThreadPoolExecutor
from string import ascii_lowercase

import pytest

from tests.release.releases import write_metadata
from tests.support.servers import ServerProcess, run_command
from tools.workspace import ROOT

EXAMPLE = ROOT / "examples/plugin_backend.py"
SERVE = ("any-name", "--backend", "counting")


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / EXAMPLE.name).symlink_to(EXAMPLE)
    write_metadata(
        site, "plugin", "1", {"tokenwire.backends": {"counting": "plugin_backend:create"}}
    )
    return {"PYTHONPATH": str(site)}


@pytest.fixture(scope="module")
def client(env):
    with ServerProcess(*SERVE, "--max-concurrent=4", env=env) as server:
        yield server.client


def test_it_imports_only_the_top_of_the_package():
    assert set(re.findall(r"tokenwire\w*[\w.]*(?= import)", EXAMPLE.read_text())) == {
        "tokenwire_backends"
    }


def test_concurrent_requests_each_get_their_own_answer(client):
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda start: client.complete(start, max_tokens=9).text, "abcdefgh")
    assert list(answers) == [ascii_lowercase[i + 1 : i + 10] for i in range(8)]


def test_it_gains_the_prefix_cache_constraints_and_seeds(client):
    prompt = "A shared prefix, and then a"
    client.complete(prompt, max_tokens=1)
    again = client.complete(prompt, regex="[a-z][0-9]")
    assert (again.text, again.usage.cached_tokens) == ("b0", len(prompt) - 1)
    sampled = [
        client.complete("a", temperature=5, seed=seed, max_tokens=20).token_ids
        for seed in (1, 1, 2)
    ]
    assert sampled[0] == sampled[1] != sampled[2]


def test_a_cache_that_cannot_hold_one_request_is_refused_at_start(env):
    result = run_command("serve", *SERVE, "--cache-tokens=64", "--listen=127.0.0.1:0", env=env)
    assert result.returncode == 1
    assert "a context of 1024 and a KV cache of 64" in result.stderr
