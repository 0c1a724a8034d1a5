"""Find a model's files, on disk or on the hub."""

import glob
import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import TypeVar

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading import hub
from tokenwire_backends.loading.fingerprint import fingerprint_files

PathT = TypeVar("PathT", bound=PurePath)

_GGUF_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_DESCRIPTION_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab*.txt"]
_IDENTIFYING_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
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

    def fingerprint(self, weights: list[Path]) -> str:
        """Return the fingerprint of a model folder's configuration, tokenizer and `weights`."""
        small = [self.path / name for name in _IDENTIFYING_FILES]
        return fingerprint_files([*filter(Path.exists, small), *weights])


def is_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf") or _starts_like_gguf(Path(model).expanduser())


def public_name(model: str) -> str:
    """Return a name for the model that reveals no local path."""
    path = Path(model).expanduser()
    if not path.exists():
        return model
    return path.resolve().name if path.name in ("", "..") else path.name.removesuffix(".gguf")


def gguf_file(model: str, revision: str | None) -> Source:
    """Find a local GGUF file, or download `org/repo/file.gguf` from the hub."""
    if local := _local(model, revision, could_be_remote=model.count("/") >= 2):
        if local.path.is_dir():
            raise LoadError(f"{model} is a folder; the llama-cpp backend needs a .gguf file")
        source = local
    else:
        owner, name, inside = model.split("/", 2)
        source = _hub_file(f"{owner}/{name}", PurePosixPath(inside), revision)
    if not _starts_like_gguf(source.path):
        raise LoadError(f"{model} is not a readable GGUF file; download or convert it again")
    return source


def gguf_parts(path: PathT) -> list[PathT]:
    """Return all the files of a model, which may be split into several."""
    if not (split := _GGUF_PART.search(path.name)):
        return [path]
    stem, total = path.name[: split.start()], split[1]
    return [path.with_name(f"{stem}-{n:05}-of-{total}.gguf") for n in range(1, int(total) + 1)]


def model_folder(model: str, revision: str | None, *, with_code: bool = False) -> Source:
    """Return a folder with the model's configuration and tokenizer.

    `model_weights` gets the rest, so a model of the wrong kind can be refused before gigabytes are
    downloaded.
    """
    source = _local(model, revision, could_be_remote=model.count("/") <= 1)
    if not source:
        patterns = [*_DESCRIPTION_FILES, *(["*.py"] if with_code else [])]
        folder = hub.snapshot(model, revision, patterns)
        source = Source(folder, folder.name)
    if not source.path.is_dir():
        raise LoadError(f"{model} is a file; give the model's folder, or a .gguf file to llama-cpp")
    if not (source.path / "config.json").exists():
        raise LoadError(f"{model} has no config.json; if it holds GGUF files, name one of them")
    return source


def model_weights(model: str, source: Source) -> list[Path]:
    for unsplit, pattern in _WEIGHT_FILES.items():
        if not (source.path / unsplit).exists():
            if shards := _indexed_shards(model, source, f"{unsplit}.index.json"):
                # Resume tokens hold a fingerprint, which has always covered all files of this name.
                return sorted({*shards, *source.path.glob(pattern)})
            if source.revision:
                hub.snapshot(model, source.revision, [pattern])
        if files := sorted(source.path.glob(pattern)):
            return files
    raise LoadError(f"{model} has no safetensors or pytorch_model.bin files; get its weights")


def _indexed_shards(model: str, source: Source, index: str) -> list[Path]:
    """Return the files that the index lists, or none if it is of no use."""
    try:
        names = sorted(set(json.loads((source.path / index).read_bytes())["weight_map"].values()))
        shards = [source.path / name for name in names]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
    if source.revision and not all(map(Path.exists, shards)):
        hub.snapshot(model, source.revision, list(map(glob.escape, names)))
    missing = [shard.name for shard in shards if not shard.exists()]
    # A converted model often keeps the index of its original, and has none of those files.
    if len(missing) == len(shards):
        return []
    if missing:
        raise LoadError(f"{model} lacks {missing[0]}, which {index} lists; get all its weights")
    return shards


def _local(model: str, revision: str | None, *, could_be_remote: bool) -> Source | None:
    path = Path(model).expanduser()
    if path.exists():
        if revision:
            raise LoadError(f"--revision is for hub models, but {model} is on disk; leave it out")
        return Source(path)
    if model.startswith(("/", ".", "~")) or not could_be_remote or not model:
        raise LoadError(f"{model} does not exist; check the path, or give a hub name (org/repo)")
    return None


def _starts_like_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def _hub_file(repo: str, path: PurePosixPath, revision: str | None) -> Source:
    first, *_ = hub.files(repo, revision, gguf_parts(path))
    return Source(first, first.parents[len(path.parts) - 1].name)
