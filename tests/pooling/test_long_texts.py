"""A very long text is tokenized only as far as it is kept, and the same tokens are kept."""

import random

import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

from tests.pooling.conftest import LONG, QUERY, TEXTS, edit, scores, vectors
from tests.support.servers import refused
from tests.support.tiny_encoders import save_embedder, save_reranker
from tokenwire_server.preprocess import chunks, pooling

WORDS = " ".join([*TEXTS, LONG[:60]]).replace("</s>", "").split(" ")


def essay(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


@pytest.fixture
def tokenized(monkeypatch):
    """Give the lengths of the texts that reach the tokenizer."""
    lengths, own = [], pooling.LazyTokens

    def watched(encode, *arguments, **options):
        return own(lambda text: lengths.append(len(text)) or encode(text), *arguments, **options)

    monkeypatch.setattr(pooling, "LazyTokens", watched)
    return lengths


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_text_to_embed(serve, tmp_path, unigram_folder, tokenized, side):
    folder = save_embedder(tmp_path, unigram_folder, "xlm-roberta")
    edit(folder / "tokenizer_config.json", truncation_side=side)
    client, text = serve(folder), essay(0, 20_000)
    expected = SentenceTransformer(str(folder)).encode([text])
    huge = " ".join([text] * 55)
    assert len(huge) > 5_000_000
    response = client.embed(huge, truncate=True)
    assert vectors(response) == pytest.approx(expected, abs=1e-4)
    tokens = 55 * len(AutoTokenizer.from_pretrained(folder).encode(text))
    assert response.truncated_tokens == pytest.approx(tokens, rel=0.1)
    with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG", "inputs[0]") as caught:
        client.embed(huge)
    assert "makes an input of about" in caught.value.message
    assert 0 < sum(tokenized) < 100_000


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_pair_to_rerank(serve, tmp_path, unigram_folder, tokenized, monkeypatch, side):
    # The library pairs all the pieces that it cuts off, which for long texts takes gigabytes.
    monkeypatch.setattr(chunks, "_CHUNK", 400)
    monkeypatch.setattr(chunks, "_SEARCH", 200)
    monkeypatch.setattr(pooling, "_MAX_COUNTED_CONTEXTS", 1)
    folder = save_reranker(tmp_path, unigram_folder, "xlm-roberta")
    # The two sides share an odd number of tokens, of which the longer gets one more.
    edit(folder / "tokenizer_config.json", truncation_side=side, model_max_length=127)
    client, model, text = serve(folder), CrossEncoder(str(folder)), essay(0, 300)
    texts = [QUERY, text, f"{text} more", essay(1, 200), essay(2, 400)]
    for query in (QUERY, text, f"{text} more and more"):
        expected = model.predict([(query, each) for each in texts])
        assert scores(client.rerank(query, texts, truncate=True)) == pytest.approx(
            expected, abs=1e-5
        )
    tokenized.clear()
    huge = client.rerank(QUERY, [" ".join([text] * 3000)], truncate=True)
    assert scores(huge) == pytest.approx(model.predict([(QUERY, text)]), abs=1e-5)
    assert 0 < sum(tokenized) < 50_000
