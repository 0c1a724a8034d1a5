"""Model folders of every vintage are served, or refused in one line that names the file."""

import codecs
import json
import shutil

import pytest
import sentencepiece
import tokenizers
import torch
from safetensors.torch import load_file

from tests.support import mistral_files, tiny_models
from tests.support.reference import Reference, user
from tests.support.servers import ServerProcess
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.transformers.backend import load_model

TEXT = "Good morning  all, 野 12\n"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def read(folder):
    return Checkpoint(LoadOptions(model=str(folder)))


def remove(folder, *patterns):
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        path.unlink()


def update(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def named(**templates):
    return [{"name": name, "template": template} for name, template in templates.items()]


@pytest.mark.parametrize(
    ("configured", "files", "expected"),
    [
        (None, {}, (None, None)),
        (None, {"chat_template.json": "B"}, ("B", None)),
        ("A", {"chat_template.json": "B"}, ("B", None)),
        ("A tools", {"chat_template.json": "B"}, ("B", "A tools")),
        ("A", {"chat_template.json": "B", "chat_template.jinja": "\ufeffC\r\nD"}, ("C\nD", None)),
        (named(rag="R", default="A", tool_use="T"), {}, ("A", "T")),
        (named(chatml="A"), {}, ("A", None)),
        (None, {"chat_template.json": named(default="B", tool_use="T")}, ("B", "T")),
        ("A", {"additional_chat_templates/tool_use.jinja": "T"}, ("A", "T")),
        (
            None,
            {"chat_template.jinja": "C", "additional_chat_templates/rag.jinja": "R"},
            ("C", None),
        ),
    ],
)
def test_each_place_for_a_chat_template(folder, configured, files, expected):
    remove(folder, "chat_template.jinja")
    update(folder / "tokenizer_config.json", chat_template=configured)
    (folder / "additional_chat_templates").mkdir()
    for name, template in files.items():
        text = json.dumps({"chat_template": template}) if name.endswith(".json") else template
        (folder / name).write_bytes(text.encode())
    engine = ("context_length", "max_concurrent", "capabilities", "device", "quantization")
    info = read(folder).info(**dict.fromkeys(engine), versions={})
    assert (info.chat_template, info.tool_template) == expected


def test_an_old_folder_is_served_like_the_new_one(folder, tiny_model):
    """It has pickled weights, SentencePiece's file alone, and a processor's chat template."""
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    remove(folder, "*.safetensors", "tokenizer.json", "*_config.json", "chat_template.jinja")
    old = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(old))
    template = json.dumps({"chat_template": tiny_models.TEMPLATE})
    (folder / "chat_template.json").write_text(template, encoding="utf-8-sig")
    reference = Reference(tiny_model())
    with ServerProcess(folder, "--threads=1") as server:
        answer = server.client.complete(messages=user(TEXT), temperature=0, max_tokens=8)
    reference.assert_greedy(user(TEXT), answer.token_ids, 8)


def test_sentencepieces_file_with_no_configuration(folder):
    remove(folder, "tokenizer*.json")
    theirs = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert read(folder).tokenizer().encode(TEXT) == theirs.encode(TEXT)


def test_a_vocabulary_with_its_merges(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gpt2"), tmp_path / "model")
    remove(folder, "tokenizer*")
    theirs = tokenizers.ByteLevelBPETokenizer()
    theirs.train_from_iterator([TEXT] * 5, special_tokens=["<|endoftext|>"], show_progress=False)
    theirs.save_model(str(folder))
    assert read(folder).tokenizer().encode(TEXT) == theirs.encode(TEXT).ids


def test_tekken_alone(folder):
    remove(folder, "tokenizer*")
    mistral_files.save_tekken(folder, tiny_models.VOCAB_SIZE)
    checkpoint = read(folder)
    tokenizer = checkpoint.tokenizer()
    # The file's last six tokens are Go, od, Good, " a", ll and " all".
    assert tokenizer.encode("[INST]Good all") == [3, 636, 639]
    assert (tokenizer.vocabulary.bos_id, tokenizer.vocabulary.adds_bos) == (1, True)
    assert checkpoint.end_ids == {2}


def test_mistrals_own_format_points_to_vllm(tiny_model, tmp_path):
    with pytest.raises(LoadError, match=r"params\.json .* --backend vllm"):
        read(mistral_files.save_native(tmp_path / "native", tiny_model()))


@pytest.fixture(scope="module")
def sharded(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("sharded") / "model")
    remove(folder, "model.safetensors")
    Reference(tiny_model()).model.save_pretrained(folder, max_shard_size="3MB")
    return folder


@pytest.mark.parametrize(
    ("name", "damage", "complaint"),
    [
        (SHARD, lambda content: content[:-100], "not fully covered"),
        (SHARD, lambda _: b"", "header too small"),
        (SHARD, lambda _: POINTER, "git lfs pull"),
        ("tokenizer.json", lambda _: POINTER, "git lfs pull"),
        ("tokenizer.json", lambda content: content[:-100], "is not JSON"),
        ("config.json", lambda content: codecs.BOM_UTF8 + content, "byte order mark"),
        ("config.json", lambda content: content.replace(b"true", b"True"), "is not JSON: .* line"),
        ("tokenizer_config.json", lambda content: codecs.BOM_UTF8 + content, "byte order mark"),
        ("chat_template.jinja", lambda content: content.decode().encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(sharded, tmp_path, name, damage, complaint):
    path = shutil.copytree(sharded, tmp_path / "model") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LoadError, match=f"{name}.*{complaint}") as caught:
        load_model(LoadOptions(model=str(path.parent)))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "key", "complaint"),
    [
        ("config.json", "hidden_size", "hidden_size.*expected int, got str"),
        ("generation_config.json", "eos_token_id", "eos_token_id .* is '256'"),
        ("tokenizer_config.json", "model_max_length", "cannot load the tokenizer"),
    ],
)
def test_a_number_in_quotes(folder, name, key, complaint):
    update(folder / name, **{key: "256"})
    with pytest.raises(LoadError, match=complaint):
        _ = read(folder).end_ids
