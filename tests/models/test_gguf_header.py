"""The reader of GGUF files, on whole, split and damaged ones, and the facts in a header."""

import gguf
import numpy as np
import pytest

from tests.support import gguf_files
from tokenwire_backends import LoadError
from tokenwire_backends.llama_cpp.library import api
from tokenwire_backends.loading.fingerprint import fingerprint_files, fingerprint_tensors
from tokenwire_backends.loading.gguf.file import GgufFile
from tokenwire_backends.loading.gguf.info import describe, identify

TYPES = gguf.GGMLQuantizationType
WEIGHTS = {f"w{n}": np.arange(n, n + 384, dtype=np.float32).reshape(2, 3, 64) for n in range(3)}


def write(path, metadata=None, tensors=WEIGHTS, raw_dtype=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor, raw_dtype=raw_dtype)
    gguf_files.finish(writer)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


@pytest.fixture
def parts(path):
    write(path, {"llama.block_count": 2}, split_max_tensors=2)
    return sorted(path.parent.iterdir())


def values(tensor):
    return tensor.read(range(tensor.out_features)).view(np.float32).reshape(tensor.shape)


def test_metadata_and_tensors(path):
    given = {"llama.block_count": 2, "yes": True, "half": 0.5, "text": "é"}
    file = GgufFile(write(path, given | {"numbers": [1, -2], "words": ["a", "", "中"]}))
    assert file.metadata.items() >= given.items()
    assert (file.architecture, file.setting("block_count")) == ("llama", 2)
    assert file.metadata["numbers"].tolist() == [1, -2]
    assert list(file.metadata["words"].texts()) == ["a", "", "中"]
    assert np.array_equal(values(file.tensors["w1"]), WEIGHTS["w1"])
    assert np.array_equal(values(file.tensors["w2"][1]), WEIGHTS["w2"][1])


def test_a_scalar_and_a_type_that_we_have_no_kernel_for(path):
    tensors = {"scalar": np.array(3, np.float32), "integers": np.arange(5, dtype=np.int32)}
    file = GgufFile(write(path, tensors=tensors))
    assert values(file.tensors["scalar"]).tolist() == [3]
    assert file.tensors["integers"].type_id == TYPES.I32


def test_a_split_file_is_read_whole_from_any_part(parts):
    for part in parts:
        file = GgufFile(part)
        assert (file.paths, file.setting("block_count")) == (parts, 2)
        assert all(np.array_equal(values(file.tensors[name]), WEIGHTS[name]) for name in WEIGHTS)


def test_a_missing_part(parts):
    parts[1].unlink()
    with pytest.raises(LoadError, match=r"lacks its part m-00002-of-00002\.gguf"):
        GgufFile(parts[0])


def test_a_renamed_part(parts, path):
    with pytest.raises(LoadError, match="one part of a split model"):
        GgufFile(parts[0].rename(path))


@pytest.mark.parametrize("tensors", [{"w": np.ones(8, np.float32)}, {}])
def test_a_file_that_is_cut_anywhere(path, tensors):
    content = write(path, {"numbers": [1], "words": ["a", "last"]}, tensors).read_bytes()
    for size in range(len(content.rstrip(b"\0"))):
        path.write_bytes(content[:size])
        with pytest.raises(LoadError, match="download or convert it again"):
            GgufFile(path)


def test_any_damaged_byte_is_read_or_refused(path):
    content = write(path, {"numbers": [1], "words": ["a"]}, {"w": WEIGHTS["w0"]}).read_bytes()
    refused = set()
    for index in range(GgufFile(path).tensors["w"].offset):
        path.write_bytes(content[:index] + b"\xff" + content[index + 1 :])
        try:
            GgufFile(path)
        except LoadError:
            refused.add(index)
    assert refused >= set(range(8))


def test_a_folder_in_place_of_a_file(path):
    path.mkdir()
    with pytest.raises(LoadError, match="Is a directory"):
        GgufFile(path)


def test_fingerprints_cover_every_part_and_extra_file(parts, tmp_path):
    def offsets(path):
        tensors = gguf.GGUFReader(path).tensors if path.suffix == ".gguf" else []
        return [tensor.data_offset for tensor in tensors]

    projector = write(tmp_path / "mmproj.gguf", tensors={"w": np.arange(2**16, dtype=np.float32)})
    (config := tmp_path / "config.json").write_text("{}")
    paths, found = [*parts, projector, config], identify(GgufFile(parts[0]), projector, config)
    assert found["fingerprint"] == fingerprint_files(paths)
    assert found["tensor_fingerprint"] == fingerprint_tensors(paths, offsets)


def test_quantizations_have_llama_cpps_names(path):
    for file_type in [*range(64), 1024 + 15]:
        name = api.llama_ftype_name(file_type).decode()
        name = name.removeprefix("(guessed) ").removeprefix("all ")
        for size in ("Small", "Medium", "Large"):
            name = name.replace(f" - {size}", f"_{size[0]}")
        file = GgufFile(write(path, {"general.file_type": file_type}))
        assert identify(file)["quantization"] == name


@pytest.mark.parametrize(
    ("kind", "name"), [("Q4_K", "Q4_K_M"), ("BF16", "BF16"), ("IQ2_S", "IQ2_S - 2.5 bpw")]
)
def test_an_unstated_quantization_follows_the_tensors(path, kind, name):
    block = np.zeros((1, gguf.GGML_QUANT_SIZES[TYPES[kind]][1]), np.uint8)
    file = GgufFile(write(path, tensors={"w": block}, raw_dtype=TYPES[kind]))
    assert identify(file)["quantization"] == name


def test_templates_defaults_and_bans(path):
    metadata = {
        "tokenizer.chat_template": "chat",
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.ggml.tokens": ["a", "b"],
        "tokenizer.ggml.suppress_tokens": [-1, 1, 2],
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 20,
        "general.sampling.min_p": 0.0,
        "general.sampling.mirostat": 0,
        "general.sampling.penalty_last_n": 64,
    }
    found = describe("m", GgufFile(write(path, metadata)))
    assert (found["chat_template"], found["tool_template"]) == ("chat", "tools")
    assert found["sampling_defaults"] == {"temperature": 0.7, "top_k": 20, "min_p": 0}
    assert found["bans"].ids == {1}
    bare = describe("m", GgufFile(write(path)))
    assert (bare["chat_template"], bare["sampling_defaults"], bare["bans"].ids) == (None, {}, set())


@pytest.mark.parametrize(
    ("key", "value"),
    [("sequence", "top_k"), ("mirostat", 2), ("xtc_probability", 0.5), ("penalty_last_n", 64)],
)
def test_sampling_that_no_engine_applies_is_refused(path, key, value):
    metadata = {"general.sampling.penalty_repeat": 1.1, f"general.sampling.{key}": value}
    with pytest.raises(LoadError, match=f"m sets general.sampling.{key}={value}"):
        describe("m", GgufFile(write(path, metadata)))
