"""`tokenizer.json` decides how text is split, whatever class the configuration names."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, normalizers

from tokenwire_backends import LoadOptions
from tokenwire_backends.llama_cpp.bindings import Model
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.loading.gguf.vocabulary import GgufTokenizer
from tools import artifacts

TEXTS = [
    "Stock:\n\n1. pears    17",
    "<|im_start|>user\nOrder  5179,\t\t2024-01-05 \n\n\n 3.5%<|im_end|>\n",
    "def f():\n    return   10\r\n",
    " José, Jose\u0301 and 野 ½ １２",
    "<s>Good morning</s>all",
]


def served(folder):
    return Checkpoint(LoadOptions(model=str(folder))).tokenizer()


def own_ids(folder, text):
    own = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return own.encode(text, add_special_tokens=False).ids


def test_a_checkpoint_and_its_gguf_split_text_as_the_file_does():
    folder = artifacts.hub_model()
    expected = [own_ids(folder, text) for text in TEXTS]
    gguf = GgufTokenizer(Model(artifacts.gguf_model("f32"), vocab_only=True))
    for tokenizer in (served(folder), gguf):
        assert list(map(tokenizer.encode, TEXTS)) == expected
        assert tokenizer.encode_plain(TEXTS[0], after_special=True) == expected[0]


@pytest.mark.parametrize("named", ["Llama", "GPT2", "Qwen2", "Gemma", "GPTNeoX", "Cohere"])
def test_no_class_overrides_the_file(tiny_model, tmp_path, named):
    """The file has Llama 2's own rules, which put a space after each special token."""
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    own = Tokenizer.from_file(str(folder / "tokenizer.json"))
    own.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    own.pre_tokenizer = None
    own.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": f"{named}Tokenizer", "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = served(folder)
    texts = [text for text in TEXTS if "<|" not in text]
    assert list(map(tokenizer.encode, texts)) == [own_ids(folder, text) for text in texts]
    assert tokenizer.vocabulary.adds_bos


def test_the_class_still_names_the_tokens_that_the_configuration_does_not(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    assert served(folder).vocabulary.named_tokens["eos_token"] == "</s>"
