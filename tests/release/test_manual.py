"""The programs that the release's manual shows run on today's code, and print the same."""

import sys

import pytest

from tests.release.releases import TODAY, write_metadata
from tests.support.servers import run_command
from tests.support.snippets import snippets

# Each program prints at least this much before any answer that it samples without a seed.
GREEDY_CHARACTERS = 40


@pytest.mark.parametrize(
    ("page", "index"), [("README.md", 0), ("docs/clients.md", 0), ("docs/embeddings.md", 2)]
)
def test_a_client_program_prints_the_same(release, real_servers, page, index):
    program, lines = snippets(release.root / page, "python")[index], []
    for source, server in zip((release, TODAY), real_servers("llama-cpp"), strict=True):
        code = program.replace("localhost:50051", server.target)
        result = run_command("-P", "-c", code, env=source.env(), command=[sys.executable])
        assert result.returncode == 0, result.stderr
        lines.append(result.stdout.strip()[:GREEDY_CHARACTERS])
    assert lines[0]
    assert lines[1] == lines[0]


def test_the_plugin_counts_and_the_extension_shouts(release, tmp_path):
    (tmp_path / "shout.py").write_text(snippets(release.root / "docs/loops.md", "python")[0])
    backends = {"counting": "plugin_backend:create"}
    write_metadata(tmp_path, "counting", "1", {"tokenwire.backends": backends})
    flags = ("--backend=counting", "--extension=shout:Shout")
    with TODAY.serve("any-name", *flags, path=[tmp_path, release.root / "examples"]) as server:
        assert server.client.complete("a", max_tokens=3).text == "BCD"
