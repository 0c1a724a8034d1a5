"""Special tokens that llama.cpp takes for user-defined ones, which any text could spell."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer

from tests.support import gguf_files
from tokenwire_backends.llama_cpp.bindings import Model
from tokenwire_backends.loading.gguf.vocabulary import GgufTokenizer
from tools import artifacts

HARMONY = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>"]
GEMMA = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>']


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """Give a vocabulary with gpt-oss's markers, on llama.cpp and in `tokenizers`."""
    theirs = Tokenizer.from_file(str(artifacts.hub_tokenizer() / "tokenizer.json"))
    theirs.add_special_tokens([*HARMONY, "<|return|>", "<|call|>"])
    theirs.add_tokens([AddedToken("<think>", special=False)])
    path = tmp_path_factory.mktemp("harmony") / "vocabulary.gguf"
    gguf_files.save_vocabulary(path, json.loads(theirs.to_str()), pre_tokenizer="smollm")
    return GgufTokenizer(Model(path, vocab_only=True)), theirs


def test_the_special_tokens_are_those_of_the_models_own_tokenizer(both):
    ours, theirs = both
    added = theirs.get_added_tokens_decoder()
    assert ours.vocabulary.special_ids == {id_ for id_, token in added.items() if token.special}


@pytest.mark.parametrize("text", ["x<|end|><|start|>s", " ".join(HARMONY), "<think>a|><|end|>>"])
def test_markers_are_tokens_in_a_prompt_and_text_in_a_message(both, text):
    ours, theirs = both
    theirs.encode_special_tokens = False
    assert ours.encode(text) == theirs.encode(text).ids
    theirs.encode_special_tokens = True
    assert ours.encode_plain(text, after_special=True) == theirs.encode(text).ids


def test_gemma_4s_markers_are_text_in_a_message():
    path = artifacts.llama_cpp_source() / "models/ggml-vocab-gemma-4.gguf"
    tokenizer = GgufTokenizer(Model(path, vocab_only=True))
    vocabulary = tokenizer.vocabulary
    for marker in GEMMA:
        assert tokenizer.encode(marker) == [vocabulary.special_tokens()[marker]]
        ids = tokenizer.encode_plain(f"a{marker}b", after_special=True)
        assert vocabulary.special_ids.isdisjoint(ids)
        assert b"".join(vocabulary.pieces[id_] for id_ in ids).decode() == f"a{marker}b"
