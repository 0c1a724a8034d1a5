"""Identify model files by their content, but not their names, without reading all of it."""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path

_PAGE_BYTES = 4096
# Norms and biases are below this size, and so are read whole.
_MAX_WHOLE_TENSOR_BYTES = 2**17
_PAGES_PER_TENSOR = 8
# Resume tokens hold a hash that was made with these two, so they may not change.
_HEAD_BYTES = 16 * 2**20
_PAGES_PER_FILE = 512


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Return a hash of the files' sizes, heads and evenly spaced pages."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(size.to_bytes(8))
            for _ in range(_HEAD_BYTES // 2**20):
                digest.update(file.read(2**20))
            if size > _HEAD_BYTES:
                span = size - _HEAD_BYTES
                for page in range(1, _PAGES_PER_FILE + 1):
                    file.seek(_HEAD_BYTES + span * page // _PAGES_PER_FILE - _PAGE_BYTES)
                    digest.update(file.read(_PAGE_BYTES))
    return digest.hexdigest()


def checkpoint_offsets(path: Path) -> list[int]:
    """Return where each tensor starts in a file of safetensors or of torch, and none in another."""
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            return [file.tell() + tensor["data_offsets"][0] for tensor in header.values()]
    if path.suffix == ".bin" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return [entry.header_offset for entry in archive.infolist()]
    return []


def fingerprint_tensors(
    paths: Iterable[Path], offsets_of: Callable[[Path], list[int]] = checkpoint_offsets
) -> str:
    """Return a hash of each small tensor, of pages of each large one, and of all other bytes."""
    digest = hashlib.sha256()
    for path in paths:
        bounds = [*sorted(offsets_of(path)), path.stat().st_size]
        with path.open("rb") as file:
            for start in range(0, bounds[0], 2**20):
                digest.update(file.read(min(2**20, bounds[0] - start)))
            for start, end in pairwise(bounds):
                for offset, length in _samples(end - start):
                    file.seek(start + offset)
                    digest.update(file.read(length))
    return digest.hexdigest()


def _samples(size: int) -> list[tuple[int, int]]:
    """Return the offset and the length of each part of a tensor that is read."""
    if size <= _MAX_WHOLE_TENSOR_BYTES:
        return [(0, size)]
    span, gaps = size - _PAGE_BYTES, _PAGES_PER_TENSOR - 1
    return [(span * page // gaps, _PAGE_BYTES) for page in range(_PAGES_PER_TENSOR)]


def fingerprint_adapter(path: Path) -> str:
    """Return a hash of every byte of an adapter, which is one file or a PEFT folder."""
    files = (path, path / "adapter_config.json", path / "adapter_model.safetensors")
    return fingerprint_tensors(filter(Path.is_file, files), offsets_of=lambda _: [])
