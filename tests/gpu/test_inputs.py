"""Images and embedding models on the GPU path."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertModel

from tests.support import tiny_models, tiny_vision
from tests.support.pictures import asking, png
from tests.support.servers import ServerThread
from tests.support.vision_reference import VisionReference
from tokenwire_backends import LoadOptions
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.pooling import PoolingInput
from tokenwire_backends.runtime.engine import BatchedBackend
from tokenwire_backends.transformers.pooling.loading import load_pooler


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_an_image_gives_the_models_own_tokens(load, tmp_path, dtype, chat_model, family):
    folder = tiny_vision.save(tmp_path, family, chat_model("transformers"))
    loaded, chat = load(folder), asking("Look: ", png(0), "What is this?")
    assert (loaded.info.execution_path, loaded.info.fallbacks) == ("gpu", ())
    with (
        mock.patch.object(loaded.loop, "close"),
        ServerThread(BatchedBackend(lambda: loaded)) as server,
    ):
        tokens = server.client.complete(messages=chat, temperature=0, max_tokens=6).token_ids
    rows = VisionReference(folder).logprobs(chat, tokens)
    shortfall = rows.max(1) - rows[range(len(rows)), tokens]
    assert shortfall.max() <= (0.01 if dtype == torch.float32 else 0.5)


@pytest.mark.usefixtures("load")
def test_packed_embeddings_equal_those_of_each_input_alone(
    engines, tmp_path, dtype, sentencepiece_folder
):
    folder = shutil.copytree(sentencepiece_folder, tmp_path / "model")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = BertModel(BertConfig(vocab_size=tiny_models.VOCAB_SIZE, intermediate_size=64, **sizes))
    tiny_models.enlarge_weights(model.eval())
    model.save_pretrained(folder)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    options = LoadOptions(
        model=str(folder), device=engines.device_of("transformers"), dtype=engines.dtype
    )
    loaded = load_pooler(options, Checkpoint(options), gpu_path=True)
    assert (loaded.info.execution_path, loaded.info.fallbacks) == ("gpu", ())
    inputs = [list(range(5, 5 + length)) for length in (1, 70, 9)]
    with torch.inference_mode():
        expected = np.array([model(torch.tensor([ids]))[0][0].mean(0).numpy() for ids in inputs])
    actual = loaded.pool([PoolingInput(ids, len(ids)) for ids in inputs])
    np.testing.assert_allclose(actual, expected, atol=1e-3 if dtype == torch.float32 else 0.1)
