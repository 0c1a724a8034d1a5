"""A hash of a model's files sees each of its tensors, and reads little of a large file."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tokenwire_backends.loading.fingerprint import fingerprint_tensors

FORMATS = {
    "model.safetensors": save_file,
    "pytorch_model.bin": torch.save,
    "unzipped.bin": lambda *given: torch.save(*given, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("name", FORMATS)
def test_one_value_of_a_norm_or_a_whole_matrix_changes_it(tmp_path, name):
    tensors = {"a.matrix": torch.ones(512, 512), "b.norm": torch.ones(16384)}
    tensors["c.matrix"] = torch.ones(512, 512)

    def fingerprint():
        FORMATS[name](tensors, tmp_path / name)
        return fingerprint_tensors([tmp_path / name])

    seen = [fingerprint()]
    assert fingerprint() == seen[0]
    for part in (tensors["b.norm"][9001], tensors["a.matrix"], tensors["c.matrix"]):
        part.mul_(1.5)
        seen.append(fingerprint())
    assert len(set(seen)) == 4


def test_a_terabyte_is_not_read_whole(tmp_path):
    """The file is sparse. To hash all of it would outlast the limit on a test's time."""
    size = 2**30
    index = {f"layer{n}": {"data_offsets": [n * size, (n + 1) * size]} for n in range(1024)}
    header = json.dumps(index).encode()
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate((start := file.tell()) + 1024 * size)
        before = fingerprint_tensors([path])
        file.seek(start + 700 * size)
        file.write(b"\1")
    after = fingerprint_tensors([path])
    path.unlink()
    assert after != before
