"""The command lines and variables of a release mean the same today."""

import json

import pytest

from tests.release.releases import TODAY


def test_every_released_flag_variable_default_and_choice_parses_to_the_same(release, tmp_path):
    old = release.ask("flags.py")
    (lines := tmp_path / "lines.json").write_text(json.dumps(old["lines"]))
    new = TODAY.ask("flags.py", lines)
    assert {"serve", "generate"} <= {line[0] for line, _, _ in old["lines"]}
    assert [outcome for outcome in old["outcomes"] if not isinstance(outcome, dict)] == []
    cases = zip(old["lines"], old["outcomes"], new["outcomes"], strict=True)
    changed = [(line, before, now) for line, before, now in cases if now != before]
    assert changed == []


@pytest.mark.parametrize("backend", ["token-parrot", "text-parrot"])
def test_the_default_slots_and_queue_on_a_cpu_are_the_released_ones(plugin_servers, backend):
    old, new = (server.client.get_model().limits for server in plugin_servers(backend))
    assert (new.max_concurrent, new.max_queue) == (old.max_concurrent, old.max_queue)


@pytest.mark.parametrize(
    ("flag", "lead"), [("--backend", "; use "), ("--chat-template", " one of ")]
)
def test_every_released_built_in_name_is_still_offered(release, flag, lead):
    """The parser takes any text for these flags, and the refusal of a wrong one lists the names."""

    def offered(source):
        line = ("serve", "a:b", "--listen=127.0.0.1:0", "--backend=python", flag, "unheard-of")
        complaint = source.command(*line).stderr
        assert lead in complaint
        return set(complaint.rpartition(lead)[2].strip().split(", "))

    assert offered(TODAY) >= offered(release)
