"""A GGUF file gives its original's tokens and outputs, or is refused."""

import shutil

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer

from tests.pooling.conftest import TEXTS, assert_embeds_alike, assert_reranks_alike, edit, vectors
from tests.support.tiny_encoders import WIDTH, save_embedder, save_language_reranker
from tokenwire_backends import LoadError
from tools import artifacts

SCRIPTS = [
    *("사과", "수건", "한국어 문장입니다.", "আমি বাংলায় কথা বলি", "কোন", "हिन्दी में किताब"),
    *(
        "தமிழ் மொழி",
        "がぎぐ パン",
        "Ελληνικά ΟΔΟΣ",
        "İstanbul'da",
        "a" * 101,
        "soft\u00adhyphen [SEP]",
    ),
]


@pytest.fixture(scope="module")
def mini():
    name = artifacts.EMBEDDING_MODEL
    return artifacts.gguf_model("f32", name), artifacts.hub_model(name)


def convert(folder):
    artifacts.convert_to_gguf(folder, file := folder / "model.gguf", "f32")
    return file


@pytest.mark.parametrize("has_original", [True, False])
def test_every_script_has_the_originals_tokens_and_vectors(serve, mini, has_original):
    file, folder = mini
    options = (
        {"original": str(folder)} if has_original else {"engine_args": {"pooling_type": "mean"}}
    )
    client, texts = serve(file, "llama-cpp", **options), [*SCRIPTS, *TEXTS]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    for text in texts:
        assert client.tokenize(text or " ").token_ids == tokenizer.encode(text).ids
    expected = SentenceTransformer(str(folder)).encode(texts)
    assert vectors(client.embed(texts)) == pytest.approx(expected, abs=1e-4)


def test_a_file_needs_its_own_original(serve, mini, tmp_path):
    file, folder = mini
    with pytest.raises(LoadError, match=r"length limit, prompts and Dense layers.*--original"):
        serve(file, "llama-cpp")
    with pytest.raises(LoadError, match="pooling_type contradicts"):
        serve(file, "llama-cpp", original=str(folder), engine_args={"pooling_type": "cls"})
    with pytest.raises(LoadError, match="neither embeds nor reranks"):
        serve(file, "llama-cpp", original=str(artifacts.hub_tokenizer()))
    for index, (name, changes, named) in enumerate(
        [
            ("config.json", {"num_hidden_layers": 12}, "num_hidden_layers differs"),
            ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "own.Model of its auto_map"),
            ("sentence_bert_config.json", {"config_args": {"hidden_act": "relu"}}, "hidden_act"),
            ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pool by max and mean"),
        ]
    ):
        other = tmp_path / str(index)
        shutil.copytree(folder, other, ignore=shutil.ignore_patterns("*.safetensors"))
        edit(other / name, **changes)
        with pytest.raises(LoadError, match=named):
            serve(file, "llama-cpp", original=str(other))


def test_the_files_beside_it_are_obeyed(serve, tmp_path, unigram_folder, byte_level_folder):
    options = {"prompts": {"query": "Find: "}, "default_prompt_name": "query", "truncate_dim": 24}
    folder = save_embedder(tmp_path / "a", unigram_folder, "xlm-roberta", **options)
    edit(folder / "sentence_bert_config.json", max_seq_length=40)
    shutil.copy(unigram_folder / "sentencepiece.bpe.model", folder)
    client = serve(file := convert(folder), "llama-cpp")
    assert_embeds_alike(client, folder)
    edit(folder / "config_sentence_transformers.json", truncate_dim=8)
    assert serve(file, "llama-cpp").get_model().fingerprint != client.get_model().fingerprint

    # The converter writes the same file for a model with a Dense layer.
    dense = save_embedder(tmp_path / "b", unigram_folder, "xlm-roberta", modules.Dense(WIDTH, 8))
    with pytest.raises(LoadError, match="lacks the Dense layer 2_Dense"):
        serve(file, "llama-cpp", original=str(dense))
    shutil.copy(byte_level_folder / "tokenizer.json", folder)
    with pytest.raises(LoadError, match="vocabulary differs"):
        serve(file, "llama-cpp")


def test_dense_layers_that_the_file_holds(serve, tmp_path, tiny_model):
    linear = {"bias": False, "activation_function": torch.nn.Identity()}
    later = modules.Dense(WIDTH, 96, **linear), modules.Dense(96, WIDTH, **linear)
    pieces = tmp_path / "tokenizer"
    shutil.copytree(tiny_model(), pieces, ignore=shutil.ignore_patterns("*.jinja", "model.*"))
    edit(pieces / "tokenizer_config.json", pad_token="<unk>", model_max_length=256)
    # llama.cpp assumes EmbeddingGemma's pattern of layers, and its scale of attention.
    config = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 32}
    config["sliding_window"] = 256
    folder = save_embedder(tmp_path / "gemma", pieces, "gemma3_text", *later, config=config)
    shutil.copy(pieces / "tokenizer.model", folder)
    file = folder / "model.gguf"
    artifacts.convert_to_gguf(folder, file, "f32", "--sentence-transformers-dense-modules")
    texts = TEXTS[:2]
    expected = SentenceTransformer(str(folder)).encode(texts)
    assert vectors(serve(file, "llama-cpp").embed(texts)) == pytest.approx(expected, abs=5e-3)


def test_a_decoder_embeds(serve, tmp_path, tiny_model):
    plain = {"pad_token": "<unk>", "chat_template": None}
    encoder = modules.Transformer(str(tiny_model()), processor_kwargs=plain)
    layers = [encoder, modules.Pooling(256, "lasttoken"), modules.Normalize()]
    SentenceTransformer(modules=layers).save(str(tmp_path), create_model_card=False)
    shutil.copy(tiny_model() / "tokenizer.model", tmp_path)
    # The converter records no pooling for this architecture.
    client = serve(convert(tmp_path), "llama-cpp", original=str(tmp_path))
    texts = [*TEXTS[:2], TEXTS[5]]
    for _ in range(2):  # The first call's KV must not reach the second.
        expected = SentenceTransformer(str(tmp_path)).encode(texts)
        assert vectors(client.embed(texts)) == pytest.approx(expected, abs=1e-4)


def test_a_language_model_reranks(serve, tmp_path, byte_level_folder):
    # The converter knows this reranker by its folder's name.
    folder = save_language_reranker(tmp_path / "Qwen3-Reranker", byte_level_folder)
    assert_reranks_alike(serve(file := convert(folder), "llama-cpp"), folder)
    edit(folder / "1_LogitScore/config.json", false_token_id=None)
    with pytest.raises(LoadError, match="LogitScore"):
        serve(file, "llama-cpp")


def test_a_reranker_whose_scores_would_be_wrong_is_refused(serve, tmp_path):
    folder = artifacts.hub_model(artifacts.RERANKER)
    artifacts.convert_to_gguf(folder, file := tmp_path / "a.gguf", "f16")
    with pytest.raises(LoadError, match="wrong scores for BERT rerankers"):
        serve(file, "llama-cpp", original=str(folder))
