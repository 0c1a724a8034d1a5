"""The model info that the backends read from a model's files."""

import json
import shutil

import pytest

from tokenwire_backends import LoadOptions
from tokenwire_backends.llama_cpp.bindings import Model
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.loading.fingerprint import fingerprint_files
from tokenwire_backends.loading.gguf.vocabulary import GgufTokenizer
from tools import artifacts


def checkpoint_with(tmp_path, folder, generation_config):
    shutil.copytree(folder, tmp_path / "model")
    (tmp_path / "model/generation_config.json").write_text(json.dumps(generation_config))
    return Checkpoint(LoadOptions(model=str(tmp_path / "model")))


@pytest.mark.parametrize(
    ("config", "defaults"),
    [
        ({}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0.6, "top_p": 0.9}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
    ],
)
def test_the_models_own_sampling_defaults(tmp_path, tiny_model, config, defaults):
    assert checkpoint_with(tmp_path, tiny_model(), config).decoding.sampling_defaults == defaults


def test_end_ids_come_from_the_tokenizer_and_the_generation_config(tmp_path, tiny_model):
    assert checkpoint_with(tmp_path, tiny_model(), {"eos_token_id": [7, 9]}).end_ids == {2, 7, 9}


def vocabulary_file(name):
    return artifacts.llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"


def test_end_ids_of_a_gguf_include_the_end_of_turn():
    model = Model(vocabulary_file("llama-bpe"), vocab_only=True)
    pieces = model.pieces()
    assert {pieces[token] for token in model.end_ids()} >= {b"<|end_of_text|>", b"<|eot_id|>"}


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2"])
def test_gguf_tokenizers_give_the_ids_that_llama_cpp_publishes(name):
    path = vocabulary_file(name)
    tokenizer = GgufTokenizer(Model(path, vocab_only=True))
    vocabulary = tokenizer.vocabulary
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        ids = list(map(int, line.split()))
        assert tokenizer.encode(text) == ids
        spelled = b"".join(vocabulary.pieces[token] for token in ids).decode()
        assert spelled == " " * (vocabulary.adds_space and bool(text)) + text


def test_both_engines_read_the_same_vocabulary(byte_level):
    ours = GgufTokenizer(Model(artifacts.gguf_model("f32"), vocab_only=True)).vocabulary
    theirs = byte_level.vocabulary
    assert (ours.pieces, ours.special_ids) == (theirs.pieces, theirs.special_ids)
    assert (ours.bos_id, ours.adds_bos) == (theirs.bos_id, theirs.adds_bos)


def test_the_fingerprint_follows_the_content_and_not_the_name(tmp_path):
    content = bytearray(40 * 2**20)
    for name in ("original", "renamed"):
        (tmp_path / name).write_bytes(content)
    content[30 * 2**20 : 31 * 2**20] = b"x" * 2**20
    (tmp_path / "tuned").write_bytes(content)
    original, renamed, tuned = (
        fingerprint_files([tmp_path / name]) for name in ("original", "renamed", "tuned")
    )
    assert original == renamed != tuned
