"""The snippets of the page on embeddings, each against the server that stands before it."""

import sys

import pytest

from tests.support.servers import ServerProcess, run_command
from tests.support.snippets import commands, snippets

PAGE = "docs/embeddings.md"


@pytest.mark.parametrize(
    ("index", "starts"), [(0, "[384, 384]"), (1, "Passports"), (2, "{' positive': 0.")]
)
def test_a_snippet(index, starts):
    with ServerProcess(*commands(PAGE, "tokenwire serve")[index].split()[2:]) as server:
        program = snippets(PAGE, "python")[index].replace("localhost:50051", server.target)
        printed = run_command("-c", program, command=[sys.executable]).stdout
    assert starts in printed.splitlines()[0]
