"""Compiled code on disk is private, verified, rebuilt and cleaned."""

import os
import stat
import subprocess
import time

import psutil
import pytest

from tests.support.reference import Reference
from tests.support.servers import START_TIMEOUT, TOKENWIRE, ServerProcess, eventually
from tokenwire_backends.loading.host import private_folder
from tokenwire_backends.transformers.cpu.compiler.cache import cached

CODE = bytes(range(256)) * 64


def never():
    pytest.fail("it compiled again")


def _zero_a_page(path):
    data = path.read_bytes()
    path.write_bytes(data[:4096] + bytes(4096) + data[8192:])


def _another_keys_entry(path):
    cached(path.parent, "other", lambda: b"other code")
    (path.parent / "other.code").replace(path)


def _link(path):
    path.symlink_to(path.rename(path.parent.parent / "elsewhere"))


def _pipe(path):
    path.unlink()
    os.mkfifo(path)


def _another_owner(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 12345, -1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 5000),
        lambda path: os.truncate(path, 0),
        lambda path: path.chmod(0o620),
        *(_zero_a_page, _another_keys_entry, _link, _pipe, _another_owner),
    ],
)
def test_an_entry_that_is_damaged_or_not_private_is_built_again(tmp_path, damage):
    folder = private_folder(tmp_path)
    assert cached(folder, "key", lambda: CODE) == cached(folder, "key", never) == CODE
    damage(folder / "key.code")
    assert cached(folder, "key", lambda: b"rebuilt") == cached(folder, "key", never) == b"rebuilt"


def test_in_a_shared_folder_only_this_user_can_write_the_code(tmp_path, caplog):
    tmp_path.chmod(0o777)
    cached(folder := private_folder(tmp_path), "key", lambda: CODE)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (folder, folder / "key.code")]
    assert modes == [0o700, 0o600]
    folder.chmod(0o777)
    assert private_folder(tmp_path) is None
    assert f"others can write to {folder}; delete it" in caplog.text


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, caplog):
    assert private_folder(tmp_path / "/dev/null/cache") is None
    assert (
        cached(None, "key", lambda: CODE) == cached(tmp_path / "gone", "key", lambda: CODE) == CODE
    )
    assert "the compile cache cannot be used" in caplog.text
    assert "cannot keep compiled code" in caplog.text


def test_old_entries_are_removed_and_nothing_else(tmp_path):
    for name in ("old.code", "recent.code", "notes.txt"):
        (tmp_path / name).touch()
        age = 86400 * (1 if name == "recent.code" else 31)
        os.utime(tmp_path / name, (time.time() - age,) * 2)
    cached(tmp_path, "key", lambda: CODE)
    assert sorted(os.listdir(tmp_path)) == ["key.code", "notes.txt", "recent.code"]


def test_a_server_compiles_all_before_it_is_ready_with_no_compiler_and_after_a_kill(
    tiny_model, tmp_path
):
    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    def numba_of(pid):
        children = psutil.Process(pid).children()
        return [
            each
            for each in children
            if each.cmdline()[-1:] != [] and each.cmdline()[-1].endswith("frontend")
        ]

    flags, reference = (
        (tiny_model(), "--device=cpu", "--compile-cache", tmp_path),
        Reference(tiny_model()),
    )
    killed = subprocess.Popen([*TOKENWIRE, "serve", *flags, "--listen=127.0.0.1:0"])
    try:
        eventually(lambda: len(files()) > 2, START_TIMEOUT)
        [numba] = numba_of(killed.pid)
    finally:
        killed.kill()
        killed.wait()
    eventually(lambda: not numba.is_running() or numba.status() == psutil.STATUS_ZOMBIE)

    with ServerProcess(*flags, env={"PATH": ""}) as server:
        at_start = files()
        assert not numba_of(server.process.pid)
        for length in (1, 7, 200):
            ids = list(range(300, 300 + length))
            answer = server.client.complete(tokens=ids, temperature=0, max_tokens=20)
            reference.assert_greedy(ids, answer.token_ids, 20)
        model = server.client.get_model()
        assert (model.quantization, model.execution_path) == ("float32", "compiled")
        assert server.log.count("compiling kernels for this CPU") == 1
        assert "WARNING" not in server.log
    assert {path.suffix for path in at_start if path.is_file()} == {".code"}
    with ServerProcess(*flags) as server:
        assert "compiling" not in server.log
    assert files() == at_start
