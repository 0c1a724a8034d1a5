"""Identify model files by their content without reading all of it."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

# The head holds the tensor index and, in a GGUF file, the tokenizer. The samples are dense enough
# to tell apart two fine-tunes that differ only in their attention projections.
_HEAD_BYTES = 16 * 2**20
_SAMPLES = 512
_SAMPLE_BYTES = 4096


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Return a hash of the files' sizes, heads and evenly spaced samples, but not their names."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(size.to_bytes(8))
            for _ in range(_HEAD_BYTES // 2**20):
                digest.update(file.read(2**20))
            if size > _HEAD_BYTES:
                span = size - _HEAD_BYTES
                for sample in range(1, _SAMPLES + 1):
                    file.seek(_HEAD_BYTES + span * sample // _SAMPLES - _SAMPLE_BYTES)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def fingerprint_adapter(path: Path) -> str:
    """Return a hash of every byte of an adapter, which is one file or a PEFT folder."""
    files = (path, path / "adapter_config.json", path / "adapter_model.safetensors")
    digest = hashlib.sha256()
    for each in filter(Path.is_file, files):
        with each.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
