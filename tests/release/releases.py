"""The released commit, and the means to run its code or today's in another process."""

import json
import shutil
import sys
import tarfile
import tomllib
from dataclasses import dataclass
from importlib.metadata import version
from os import pathsep
from pathlib import Path

import pytest

from tests.support.servers import ServerProcess, run_command
from tools.workspace import ROOT

RELEASE = "38dd424"

PROGRAMS = Path(__file__).parent / "programs"
_PACKAGES = {"client": "tokenwire", "server": "tokenwire_server", "backends": "tokenwire_backends"}
_GIT = ("git", "-C", ROOT)
# With -P, neither the working folder nor a program's own comes before PYTHONPATH.
_PYTHON = (sys.executable, "-P")
_TOKENWIRE = (*_PYTHON, "-m", "tokenwire")


@dataclass(frozen=True)
class Source:
    """A tree of Tokenwire's code, which other processes import before the installed one."""

    root: Path
    version: str

    def env(self, *more):
        folders = (*(self.root / folder for folder in _PACKAGES), *more)
        return {"PYTHONPATH": pathsep.join(map(str, folders))}

    def command(self, *arguments, stdin=""):
        return run_command(*arguments, stdin=stdin, env=self.env(), command=_TOKENWIRE)

    def ask(self, program, *arguments):
        """Run a file of `programs/`, and return the JSON that it prints."""
        result = run_command(PROGRAMS / program, *arguments, env=self.env(), command=_PYTHON)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def serve(self, *arguments, path=(), env=None):
        return ServerProcess(*arguments, env=self.env(*path) | (env or {}), command=_TOKENWIRE)


TODAY = Source(ROOT, version("tokenwire"))


def check_out(commit, folder):
    """Unpack a release from git's history, or skip the test if the history lacks the commit."""
    if run_command("cat-file", "-e", f"{commit}^{{commit}}", command=_GIT).returncode:
        pytest.skip(f"git's history lacks the release {commit}; try `git fetch --unshallow`")
    run_command(
        "archive", "--output", folder / "source.tar", commit, command=_GIT
    ).check_returncode()
    with tarfile.open(folder / "source.tar") as archive:
        archive.extractall(folder, filter="data")

    # Without metadata of its own, the release would get `serve` from today's entry points.
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    release = Source(folder, f"{project['version']}+{commit}")
    write_metadata(folder / "client", project["name"], release.version, project["entry-points"])

    origins = {package: str(folder / top / package) for top, package in _PACKAGES.items()}
    assert release.ask("origins.py", *origins) == origins | {"serve": release.version}
    return release


def install_parrots(site):
    """Make a folder that offers the plug-ins of `programs/`, and return it."""
    for program in ("parrot.py", "audit.py"):
        shutil.copy(PROGRAMS / program, site)
    backends = {"token-parrot": "parrot:TokenParrot", "text-parrot": "parrot:TextParrot"}
    write_metadata(site, "parrot", "1", {"tokenwire.backends": backends})
    return site


def write_metadata(folder, name, version, entry_points):
    """Write what pip would, so that `importlib.metadata` finds a distribution in the folder."""
    (metadata := folder / f"{name}-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = []
    for group, entries in entry_points.items():
        lines += [f"[{group}]", *(f"{key} = {target}" for key, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines) + "\n")
