"""The guards of the GPU kit. `make test-gpu-kit` runs a whole one."""

import sys

import pytest

from tests.support.servers import run_command
from tools.gpu import kit, parts


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    monkeypatch.setattr(kit, "_collect_wheels", lambda *_: None)


def test_a_folder_that_is_not_a_kit_is_left_alone(tmp_path):
    (tmp_path / "run.py").write_text("mine")
    with pytest.raises(SystemExit, match="neither empty nor a kit"):
        kit.build(tmp_path, kit.PYTHON)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_earlier_kit_is_replaced_only_by_one_that_fits(tmp_path, monkeypatch):
    kit.build(tmp_path, kit.PYTHON)
    (stale := tmp_path / "stale.whl").touch()
    with monkeypatch.context() as patch:
        patch.setattr(kit, "MAX_BYTES", 1000)
        with pytest.raises(SystemExit, match="the limit is"):
            kit.build(tmp_path, kit.PYTHON)
    assert stale.exists()
    kit.build(tmp_path, kit.PYTHON)
    assert not stale.exists()


def test_a_kit_for_another_python_says_how_to_make_the_right_one(tmp_path):
    kit.build(tmp_path, "3.0")
    result = run_command(command=(sys.executable, tmp_path / "run.py"))
    assert result.returncode == 1
    assert f"KIT_PYTHON=3.{sys.version_info.minor}" in result.stderr


def test_a_failed_part_fails_the_run_but_spares_the_next(monkeypatch, capsys):
    monkeypatch.setitem(parts.PARTS, "broken", parts.Part("no_such_module", []))
    monkeypatch.setitem(parts.PARTS, "absent", parts.Part("platform", [], needs="no_such_engine"))
    monkeypatch.setitem(parts.PARTS, "sound", parts.Part("platform", []))
    assert parts.main(["broken", "absent", "sound"]) == 1
    summary = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert summary == [["broken", "FAILED"], ["absent", "FAILED"], ["sound", "passed"]]
