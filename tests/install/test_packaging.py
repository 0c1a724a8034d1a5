"""The package as `pip install` delivers it outside the checkout."""

import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.servers import ServerProcess, run_command
from tools.stubs import PROTO_ROOT
from tools.workspace import CONSTRAINTS, ROOT, run_quietly

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
OLDEST = [requirement.partition(",")[0].replace(">=", "==") for requirement in DEPENDENCIES]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Make a git repository of the working tree, so that what is tested need not be committed."""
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
    """Install into a new environment, and return its `tokenwire` command."""
    run_quietly(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python")
    run_quietly(*pip, "install", "--only-binary", ":all:", *requirements)
    return [folder / "bin/tokenwire"]


def test_the_wheel_installs_no_generic_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        folders = {name.partition("/")[0] for name in archive.namelist() if "dist-info" not in name}
    assert folders == {"tokenwire", "tokenwire_server", "tokenwire_backends"}


def test_the_wheel_carries_the_proto_and_its_types(wheel, tmp_path):
    install(tmp_path, wheel, "--constraint", CONSTRAINTS)
    packages, proto = next(tmp_path.glob("lib/*/site-packages")), "tokenwire/v1/generation.proto"
    assert (packages / proto).read_text() == (PROTO_ROOT / proto).read_text()
    assert len(list(packages.glob("tokenwire*/py.typed"))) == 3
    (tmp_path / "program.py").write_text(
        "from tokenwire import Client\n"
        "for chunk in Client().generate('Hi', max_tokens='many'):\n"
        "    text: bytes = chunk.text\n"
    )
    mypy = (sys.executable, "-m", "mypy", "--python-executable", "bin/python", "program.py")
    report = subprocess.run(mypy, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    assert re.findall(r":(\d): error: .*\[(.*)\]", report) == [
        ("2", "arg-type"),
        ("3", "assignment"),
    ]


def test_importing_the_client_loads_nothing_that_it_can_do_without():
    program = "import sys, tokenwire; print(*sys.modules)"
    loaded = set(run_command("-c", program, command=[sys.executable]).stdout.split())
    assert "grpc" in loaded
    assert not loaded & {"click", "google.rpc", "numpy", "pydantic", "tokenwire_server"}


@pytest.mark.parametrize("versions", [OLDEST, ()], ids=["oldest", "newest"])
def test_the_plain_install_is_a_light_client(wheel, gguf, tmp_path, fails_to_start, versions):
    command = install(tmp_path, wheel, *versions)
    installed = {path.name for path in tmp_path.glob("lib/*/site-packages/*")}
    assert "grpc" in installed
    version = wheel.name.split("-")[1]
    assert run_command("--version", command=command).stdout == f"tokenwire {version}\n"
    assert not installed & {"torch", "numpy", "jinja2", "llama_cpp"}
    assert fails_to_start(gguf, command=command).endswith("pip install 'tokenwire[transformers]'")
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
    requirements = (f"tokenwire[server] @ {url}", "tokenizers")
    command = install(tmp_path, *requirements, "--constraint", CONSTRAINTS)
    # The engine takes minutes to compile, so it alone is shared with this environment.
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
