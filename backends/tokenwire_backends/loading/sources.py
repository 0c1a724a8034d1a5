"""Find a model's files, on disk or on the hub."""

import glob
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading import hub
from tokenwire_backends.loading.damage import refuse_lfs_pointer
from tokenwire_backends.loading.fingerprint import fingerprint_files, fingerprint_tensors
from tokenwire_backends.loading.gguf.names import choose_gguf, gguf_models, has_gguf_suffix
from tokenwire_backends.loading.gguf.names import gguf_parts as gguf_parts
from tokenwire_backends.loading.names import Location, locate
from tokenwire_backends.loading.names import public_name as public_name

log = logging.getLogger(__name__)

_DESCRIPTION_FILES = [
    *("*.json", "*.jinja", "additional_chat_templates/*.jinja"),
    *("*.model", "*.tiktoken", "merges.txt", "vocab*.txt"),
]
_IDENTIFYING_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
_MISTRAL_IDENTIFYING_FILES = ("params.json", "tekken.json")
# Repositories often hold the same weights in several formats. These are in order of preference,
# each with the name of its unsplit file and a pattern for its files where no index lists them.
_WEIGHT_FILES = {
    "model.safetensors": "model*.safetensors",
    "pytorch_model.bin": "pytorch_model*.bin",
    "consolidated.safetensors": "*.safetensors",
}


@dataclass(frozen=True)
class Source:
    path: Path
    revision: str = ""  # Only files from the hub have one, which is their commit.
    remote: Location | None = None  # More of the folder's files can be fetched from here.

    @property
    def in_mistral_format(self) -> bool:
        """Tell whether a model's folder has only Mistral's `params.json` to describe it."""
        return not (self.path / "config.json").exists()

    def fingerprint(self, weights: Sequence[Path]) -> str:
        """Return the fingerprint of a model folder's configuration, tokenizer and `weights`."""
        return fingerprint_files(self._identifying(weights))

    def tensor_fingerprint(self, weights: Sequence[Path]) -> str:
        return fingerprint_tensors(self._identifying(weights))

    def _identifying(self, weights: Sequence[Path]) -> list[Path]:
        names = _MISTRAL_IDENTIFYING_FILES if self.in_mistral_format else _IDENTIFYING_FILES
        return [*filter(Path.exists, map(self.path.joinpath, names)), *weights]

    def fetch(self, patterns: list[str]) -> None:
        if self.remote and (names := _matching(_listing(self.remote), patterns)):
            _download(self.remote, names)


def read_json(path: Path) -> Any:
    """Return a file's JSON, or an empty object if the file is not there."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def is_gguf(model: str, revision: str | None) -> bool:
    """Tell whether the name stands for GGUF files. A folder with other weights too does not."""
    location = locate(model, revision)
    if location.tag or has_gguf_suffix(location.path):
        return True
    if _names_a_file(location):
        return _starts_like_gguf(location.path)
    # The caller reports a missing installation, and cached weights save a question to the hub.
    if location.repo and (
        not find_spec("huggingface_hub") or _has_weights(_listing(location, cached=True))
    ):
        return False
    return _holds_only_gguf(_listing(location))


def gguf_file(model: str, revision: str | None) -> Source:
    """Return the first part of a GGUF model, after downloading all of them if it is on the hub."""
    location = locate(model, revision)
    path = location.path
    if not _names_a_file(location):
        if not (models := gguf_models(_listing(location))):
            hint = "the llama-cpp backend needs a .gguf file"
            raise LoadError(f"{model} holds no GGUF model; {hint}")
        chosen = choose_gguf(model, models, location.tag)
        log.info("%s stands for %s", model, chosen)
        path /= chosen
    elif location.tag:
        raise LoadError(f"{model} names both a file and a tag; leave out :{location.tag}")
    first, *_ = parts = gguf_parts(path)
    if location.repo:
        first, *_ = parts = hub.files(location.repo, location.revision, parts)
        source = Source(first, first.parents[len(path.parts) - 1].name)
    elif first.exists():
        source = Source(first, location.revision or "")
    else:
        raise LoadError(f"{model} lacks its first part, {first.name}; get all its parts")
    for part in filter(Path.is_file, parts):
        if not _starts_like_gguf(part):
            refuse_lfs_pointer(model, part)
            what = model if len(parts) == 1 else part.name
            raise LoadError(f"{what} is not a readable GGUF file; download or convert it again")
    return source


def model_folder(model: str, revision: str | None, *, with_code: bool = False) -> Source:
    """Return a folder with the model's configuration and tokenizer.

    `model_weights` gets the rest, so a model of the wrong kind can be refused before gigabytes are
    downloaded.
    """
    location = locate(model, revision)
    if _names_a_file(location):
        raise LoadError(f"{model} is a file; give the model's folder, or a GGUF file")
    files = _listing(location)
    if location.tag or _holds_only_gguf(files):
        raise LoadError(f"{model} names GGUF files; give them to transformers or to llama-cpp")
    _check_description_is_there(model, files)
    if not location.repo:
        return Source(location.path, location.revision or "")
    patterns = [*_DESCRIPTION_FILES, *(["*.py"] if with_code else [])]
    snapshot = _download(location, _matching(files, patterns))
    commit = snapshot.name
    return Source(snapshot / location.path, commit, replace(location, revision=commit))


def model_weights(model: str, source: Source) -> list[Path]:
    for unsplit, pattern in _WEIGHT_FILES.items():
        if not (source.path / unsplit).exists():
            if shards := _indexed_shards(model, source, f"{unsplit}.index.json"):
                # Resume tokens hold a fingerprint, which has always covered all files of this name.
                return sorted({*shards, *source.path.glob(pattern)})
            source.fetch([pattern])
        if files := sorted(source.path.glob(pattern)):
            return files
    raise LoadError(f"{model} has no safetensors or pytorch_model.bin files; get its weights")


def _check_description_is_there(model: str, files: list[Path]) -> None:
    if _matching(files, ["adapter_config.json"]) and not _has_weights(files):
        hint = "serve its base model, and add --adapter NAME=FOLDER"
        raise LoadError(f"{model} is an adapter and not a model; {hint}")
    is_mistrals = _matching(files, ["params.json"]) and _has_weights(files)
    if is_mistrals or _matching(files, ["config.json"]):
        return
    inner = ", ".join(sorted(str(path.parent) for path in _matching(files, ["*/config.json"])))
    hint = f"name one of its folders: {inner}" if inner else "give a model in the hub's format"
    raise LoadError(f"{model} has no config.json; {hint}")


def _indexed_shards(model: str, source: Source, index: str) -> list[Path]:
    """Return the files that the index lists, or none if it is of no use."""
    try:
        names = sorted(set(json.loads((source.path / index).read_bytes())["weight_map"].values()))
        shards = [source.path / name for name in names]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
    if not all(map(Path.exists, shards)):
        source.fetch(list(map(glob.escape, names)))
    missing = [shard.name for shard in shards if not shard.exists()]
    # A converted model often keeps the index of its original, and has none of those files.
    if len(missing) == len(shards):
        return []
    if missing:
        raise LoadError(f"{model} lacks {missing[0]}, which {index} lists; get all its weights")
    return shards


def _listing(folder: Location, *, cached: bool = False) -> list[Path]:
    """Return what a folder holds, relative to it. On disk that goes only two levels deep."""
    if folder.repo:
        files = (hub.cached_listing if cached else hub.listing)(folder.repo, folder.revision)
    else:
        files = [*folder.path.glob("[!.]*"), *folder.path.glob("[!.]*/[!.]*")]
    return [path.relative_to(folder.path) for path in files if path.is_relative_to(folder.path)]


def _download(folder: Location, names: list[Path]) -> Path:
    return hub.snapshot(folder.repo, folder.revision, [folder.path / name for name in names])


def _matching(files: list[Path], patterns: list[str]) -> list[Path]:
    def matches(name: str, pattern: str) -> bool:
        return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)

    return [path for path in files if any(matches(str(path), pattern) for pattern in patterns)]


def _has_weights(files: list[Path]) -> bool:
    weights = _matching(files, list(_WEIGHT_FILES.values()))
    return any(not path.name.startswith("adapter_") for path in weights)


def _holds_only_gguf(files: list[Path]) -> bool:
    """An adapter's folder may hold its conversion to GGUF, which is no model either."""
    is_adapter = _matching(files, ["adapter_config.json"])
    return bool(gguf_models(files)) and not (is_adapter or _has_weights(files))


def _names_a_file(location: Location) -> bool:
    return has_gguf_suffix(location.path) if location.repo else location.path.is_file()


def _starts_like_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False
