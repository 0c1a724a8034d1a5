"""The contract: its style, its compatibility, and what is generated from it."""

import shutil
import subprocess

import pytest

from tests.support.servers import run_command
from tools.stubs import BASELINE, PROTO_ROOT, generate_stubs, proto_tools, write_baseline
from tools.workspace import ROOT

GIT = ("git", "-C", ROOT)


def buf(*arguments):
    result = run_command(*arguments, command=[proto_tools() / "buf"])
    return result.returncode, result.stdout + result.stderr


def test_the_proto_is_in_style():
    assert buf("lint", PROTO_ROOT) == buf("format", "--diff", "--exit-code", PROTO_ROOT) == (0, "")


def test_the_proto_breaks_no_baseline_that_was_ever_committed(tmp_path):
    """The current baseline is not enough, since a breaking change could have rewritten it."""
    path, baselines = BASELINE.relative_to(ROOT), [BASELINE]
    for commit in run_command("log", "--format=%H", path, command=GIT).stdout.split():
        baselines.append(tmp_path / f"{commit}.binpb")
        baselines[-1].write_bytes(subprocess.check_output([*GIT, "show", f"{commit}:{path}"]))
    for baseline in baselines:
        assert buf("breaking", PROTO_ROOT, "--against", baseline) == (0, "")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("  string cache_salt = 16;", "", "was deleted"),
        ("string cache_salt = 16", "string salt = 16", "changed name"),
        ("optional int32 n = 15", "int32 n = 15", "changed cardinality"),
        ("com.tokenwire.v1", "org.tokenwire.v1", 'option "java_package" changed'),
    ],
)
def test_a_breaking_change_is_caught(tmp_path, old, new, complaint):
    copy = shutil.copytree(PROTO_ROOT, tmp_path / "proto")
    file = copy / "tokenwire/v1/generation.proto"
    file.write_text(file.read_text().replace(old, new))
    status, report = buf("breaking", copy, "--against", BASELINE)
    assert status
    assert complaint in report


def test_the_committed_stubs_and_baseline_are_current(tmp_path):
    generate_stubs(tmp_path)
    stubs = list(tmp_path.rglob("*.py*"))
    assert len(stubs) == 6
    for stub in stubs:
        committed = ROOT / "client" / stub.relative_to(tmp_path)
        assert committed.read_text() == stub.read_text(), "run `make stubs`"
    write_baseline(tmp_path / BASELINE.name)
    assert BASELINE.read_bytes() == (tmp_path / BASELINE.name).read_bytes(), "run `make stubs`"
