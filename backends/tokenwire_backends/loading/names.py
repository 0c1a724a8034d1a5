"""The ways to name a model: a path, a hub name or a hub URL, each with an optional `:TAG`."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from tokenwire_backends.errors import LoadError

_HUB_HOST = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/", re.IGNORECASE)
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
# The oldest repositories have no organization. Any other page of a repository stands for all of it.
_PAGE = re.compile(
    rf"(?P<repo>(?:[^/]+/)??[^/]+)/(?:tree|blob|resolve|raw|commits?)/{_REVISION}(?P<path>/.*)?"
)
_FILE_SYSTEM_PATH = re.compile(rf"(?P<repo>[^/@]+(?:/[^/@]+)?)(?:@{_REVISION})?(?P<path>/.*)?")
_CACHE_FOLDER_PREFIX = "models--"


@dataclass(frozen=True)
class Location:
    path: Path  # A file or a folder, which is relative to `repo` if there is one.
    repo: str = ""
    revision: str | None = None
    tag: str = ""  # It picks one of several GGUF files, usually by its quantization.


def locate(model: str, revision: str | None) -> Location:
    """Parse a model's name, with no use of the network. What is on disk comes first."""
    if local := _on_disk(model):
        if local.path.name.startswith(_CACHE_FOLDER_PREFIX) and (local.path / "snapshots").is_dir():
            return _in_cache_folder(local, revision)
        if revision:
            raise LoadError(f"--revision is for hub models, but {model} is on disk; leave it out")
        return local
    if not (remote := _from_url(model)):
        return replace(_from_hub_name(model), revision=revision)
    if revision and remote.revision not in (None, revision):
        what = f"the URL names the revision {remote.revision}, and --revision {revision}"
        raise LoadError(f"{what}; leave one of them out")
    return replace(remote, revision=revision or remote.revision)


def public_name(model: str) -> str:
    """Return a name for the model that reveals no local path, and nothing of a URL's query."""
    if local := _on_disk(model):
        path = local.path
        name = path.resolve().name if path.name in ("", "..") else path.name.removesuffix(".gguf")
        if name.startswith(_CACHE_FOLDER_PREFIX) and (path / "snapshots").is_dir():
            name = name.removeprefix(_CACHE_FOLDER_PREFIX).replace("--", "/")
        return _with_tag(name, local.tag)
    with suppress(LoadError):  # Loading reports it.
        if remote := _from_url(model):
            return _with_tag(str(remote.repo / remote.path), remote.tag)
    return model


def cached_snapshot(cache_folder: Path, revision: str | None) -> Path | None:
    """Return a revision's files in the folder that the hub's cache keeps for one repository."""
    reference = cache_folder / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision
    snapshot = cache_folder / "snapshots" / commit if commit else None
    return snapshot if snapshot and snapshot.is_dir() else None


def _on_disk(model: str) -> Location | None:
    whole = os.path.expanduser(model)
    if os.path.exists(whole):
        return Location(Path(whole))
    folder, _, tag = whole.rpartition(":")
    return Location(Path(folder), tag=tag) if "/" not in tag and os.path.isdir(folder) else None


def _in_cache_folder(folder: Location, revision: str | None) -> Location:
    snapshot = cached_snapshot(folder.path, revision)
    held = sorted((folder.path / "snapshots").iterdir())
    if not (snapshot or revision) and len(held) == 1:
        [snapshot] = held
    if not snapshot:
        commits = ", ".join(path.name for path in held) or "none"
        what = f"{folder.path} has no revision {revision or 'main'}"
        raise LoadError(f"{what}; give --revision one that it holds: {commits}")
    return replace(folder, path=snapshot, revision=snapshot.name)


def _from_hub_name(model: str) -> Location:
    name, _, tag = model.partition(":")
    parts = name.rstrip("/").split("/")
    repo = "/".join(parts[:2])
    if not name or name.startswith(("/", ".", "~")) or repo.lower().endswith(".gguf"):
        raise LoadError(f"{model} does not exist; check the path, or give a hub name (org/repo)")
    return _in_repo(model, repo, "/".join(parts[2:]), tag=tag)


def _from_url(model: str) -> Location | None:
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/") + "/"
    if model.startswith("hf://"):
        rest, pattern = model.removeprefix("hf://").removeprefix("models/"), _FILE_SYSTEM_PATH
    elif host := _HUB_HOST.match(model):
        rest, pattern = model[host.end() :], _PAGE
    elif "://" in mirror and model.startswith(mirror):
        rest, pattern = model.removeprefix(mirror), _PAGE
    elif "://" in model:
        hint = "download the model and give its path, or set HF_ENDPOINT if that is a mirror"
        raise LoadError(f"{model.partition('?')[0]} is not on the hub; {hint}")
    else:
        return None
    url = urlsplit("/" + rest.lstrip("/"))
    name, _, tag = url.path.strip("/").partition(":")
    if not name or name.startswith(("datasets/", "spaces/", "collections/")):
        raise LoadError(f"{model.partition('?')[0]} is not a model's page; give org/repo")
    if page := pattern.fullmatch(name):
        repo, revision, path = page["repo"], page["revision"], page["path"] or ""
    else:
        owner_and_name, others = name.split("/")[:2], name.split("/")[2:]
        repo, revision = "/".join(owner_and_name).removesuffix(".git"), None
        path = "/".join(others) if name.lower().endswith(".gguf") else ""
    # The hub's page gains this parameter when a reader clicks on one of its GGUF files.
    [path, *_] = parse_qs(url.query).get("show_file_info", [unquote(path)])
    return _in_repo(model, repo, path, revision and unquote(revision), tag)


def _in_repo(
    model: str, repo: str, inside: str, revision: str | None = None, tag: str = ""
) -> Location:
    path = Path(inside.lstrip("/"))
    if ".." in path.parts:
        raise LoadError(f"{model} does not exist; check the path, or give a hub name (org/repo)")
    # One file of a checkpoint stands for its folder.
    if path.suffix in (".safetensors", ".bin", ".json", ".md"):
        path = path.parent
    return Location(path, repo, revision, tag)


def _with_tag(name: str, tag: str) -> str:
    return f"{name}:{tag}" if tag else name
