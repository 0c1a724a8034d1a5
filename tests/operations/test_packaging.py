"""The proto, the stubs, and what `pip install` gives outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.servers import ServerProcess, run_command
from tools.stubs import PROTO_ROOT, generate_stubs, proto_tools
from tools.workspace import CONSTRAINTS, ROOT, run_quietly

OLDEST = ("protobuf==5.29.0", "grpcio==1.71.2", "click==8.2.0")


def test_the_proto_passes_buf_lint():
    for check in (["lint"], ["format", "--diff", "--exit-code"]):
        result = run_command(*check, PROTO_ROOT, command=[proto_tools() / "buf"])
        assert (result.returncode, result.stdout) == (0, "")


def test_the_committed_stubs_are_current(tmp_path):
    generate_stubs(tmp_path)
    stubs = list(tmp_path.rglob("*.py*"))
    assert len(stubs) == 3
    for stub in stubs:
        committed = ROOT / "client" / stub.relative_to(tmp_path)
        assert committed.read_text() == stub.read_text(), "run `make stubs`"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree, so that what is tested need not be committed."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("client", "server", "backends", "proto"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    author = ("-c", "user.name=test", "-c", "user.email=test@invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run_quietly("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run_quietly(sys.executable, "-m", "build", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


def install(folder, *requirements):
    """A new environment; gives its `tokenwire` command."""
    run_quietly(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python")
    run_quietly(*pip, "install", "--only-binary", ":all:", *requirements)
    return [folder / "bin/tokenwire"]


def test_the_wheel_installs_no_generic_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        folders = {name.partition("/")[0] for name in archive.namelist() if "dist-info" not in name}
    assert folders == {"tokenwire", "tokenwire_server", "tokenwire_backends"}


@pytest.mark.parametrize("versions", [OLDEST, ()], ids=["oldest", "newest"])
def test_the_plain_install_is_a_light_client(wheel, gguf, tmp_path, fails_to_start, versions):
    command = install(tmp_path, wheel, *versions)
    installed = {path.name for path in tmp_path.glob("lib/*/site-packages/*")}
    assert "grpc" in installed
    assert not installed & {"torch", "numpy", "jinja2", "llama_cpp"}
    assert fails_to_start(gguf, command=command).endswith("pip install 'tokenwire[llama-cpp]'")
    no_engine = fails_to_start("loops:mine", "--backend=python", command=command)
    assert no_engine.endswith("pip install 'tokenwire[server]'")
    with ServerProcess(gguf) as server:
        arguments = ("generate", "--target", server.target, "--temperature=0", "Good")
        expected = server.client.complete("Good", temperature=0, max_tokens=5).text
        result = run_command(*arguments, "--max-tokens=5", command=command)
        assert result.stdout.splitlines() == f"{expected}\n".splitlines()
        assert (
            "max_tokens: must be"
            in run_command(*arguments, "--max-tokens=0", command=command).stderr
        )


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_serves_and_streams(request, repository, gguf, tmp_path, origin):
    url = (
        f"git+file://localhost{repository}"
        if origin == "git"
        else request.getfixturevalue("wheel").as_uri()
    )
    command = install(tmp_path, f"tokenwire[server] @ {url}", "--constraint", CONSTRAINTS)
    # The engine takes minutes to compile, so it alone is borrowed from this environment.
    packages = next(tmp_path.glob("lib/*/site-packages"))
    for name in ("llama_cpp", "diskcache"):
        (packages / name).symlink_to(Path(site.getsitepackages()[0], name))
    with ServerProcess(gguf, "--chat-template=llama-2", command=command, cwd=os.sep) as server:
        messages = [{"role": "user", "content": "Hi"}]
        chunks = list(server.client.generate(messages=messages, max_tokens=4, min_tokens=4))
        assert chunks[-1].usage.completion_tokens == 4
    program = "import tokenwire_server; print(tokenwire_server.__file__)"
    location = subprocess.check_output([tmp_path / "bin/python", "-c", program], text=True)
    assert location.startswith(str(packages))
