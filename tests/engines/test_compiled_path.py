"""The compiled path: its bits, what a fault in it leads to, and what a step costs in memory."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.support import tiny_models
from tests.support.reference import Reference
from tests.support.servers import ServerProcess, tokens_of
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.backend import load_model
from tokenwire_backends.transformers.cpu import decompositions, linear

IDS = list(range(300, 340))


def load(folder, **options):
    return load_model(LoadOptions(model=str(folder), threads=2, device="cpu", **options))


def logits(loaded, ids=IDS, start=0):
    segment = Segment(0, start, ids, len(ids), block_table=range(256))
    return loaded.loop.runner.model.forward([segment]).copy()


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


def test_wrong_generated_code_is_caught_at_start(tiny_model, monkeypatch, caplog):
    monkeypatch.setitem(decompositions.DECOMPOSITIONS, "neg", torch.clone)
    loaded = load(tiny_model())
    assert (loaded.info.execution_path, loaded.info.fallbacks) == ("uncompiled", ("compiled",))
    [warning] = warnings(caplog)
    assert "cannot take the compiled path: its logits differ" in warning
    assert error(logits(loaded), Reference(tiny_model()).logits(IDS)) < 1e-4


def test_a_wrong_product_is_refused_at_start(tiny_model, monkeypatch):
    right = linear.TensorRows.read
    monkeypatch.setattr(linear.TensorRows, "read", lambda *given: right(*given)[::-1].copy())
    monkeypatch.setattr(linear, "_CHECKED", set())
    with pytest.raises(LoadError, match="the float32 kernel gives wrong results"):
        load(tiny_model())


def test_answers_in_int8_are_the_same_alone_under_load_beside_a_lora_and_resumed(
    tiny_model, tmp_path
):
    """This model has a recurrent state and experts, either of which would magnify one bit."""
    folder = tiny_model("granitemoehybrid")
    lora = tiny_models.save_adapter(
        tmp_path, folder, "lora", 0, ["q_proj", "in_proj", "input_linear"]
    )
    options = {"max_tokens": 24, "suppress_eos": True, "seed": 5, "logprobs": 0}
    with ServerProcess(folder, "--device=cpu", "--quantize=int8", f"--adapter=a={lora}") as server:

        def ask(number, **others):
            ids, adapter = list(range(300 + number, 305 + 9 * number)), "" if number % 4 else "a"
            return server.client.complete(tokens=ids, adapter=adapter, **options | others)

        alone = [ask(number, cache_salt="alone") for number in range(12)]
        with ThreadPoolExecutor(12) as pool:
            together = list(pool.map(ask, range(12)))
        held = {
            "resume_token": alone[1].choices[0].start.resume_token,
            "token_ids": alone[1].token_ids[:9],
        }
        rest = server.client.generate(
            tokens=list(range(301, 314)), resume=held, cache_salt="alone", **options
        )
        assert tokens_of(rest) == alone[1].token_ids[9:]
        assert "exact_resume" in server.client.get_model().capabilities
    assert [each.logprobs for each in together] == [each.logprobs for each in alone]


@pytest.mark.parametrize(
    ("options", "bytes_per_value", "tolerance"),
    [
        ({}, 4, 1e-5),
        ({"dtype": "bfloat16"}, 2, 0.03),
        ({"dtype": "float16"}, 2, 0.005),
        ({"quantize": "int8"}, 1.125, 0.07),
    ],
    ids=str,
)
def test_each_precision_is_close_to_float32_and_the_same_in_any_batch(
    tiny_model, options, bytes_per_value, tolerance
):
    loaded = load(tiny_model(), **options)
    assert loaded.info.execution_path == "compiled"
    # The cache holds keys and values for 2 layers, each with 2 heads of size 64. In int8, a head
    # also takes 12 bytes of scales for each token, and 64 for each block's anchor.
    assert loaded.loop.runner.sizes.bytes_per_token == 2 * 2 * 2 * 64 * bytes_per_value
    whole = logits(loaded)
    assert error(whole, Reference(tiny_model()).logits(IDS)) < tolerance
    singly = [logits(loaded, [token], start)[0] for start, token in enumerate(IDS)]
    np.testing.assert_array_equal(singly, whole)


def test_a_decode_step_on_a_long_history_allocates_nothing(tmp_path, sentencepiece_folder):
    folder = tiny_models.save_model(
        tmp_path, sentencepiece_folder, "llama", max_position_embeddings=4096
    )
    ids = torch.randint(640, (4001,), generator=torch.Generator().manual_seed(0)).tolist()
    loaded = load(folder)
    for start in range(0, 4000, 500):
        logits(loaded, ids[start : start + 500], start)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as step:
        last = logits(loaded, ids[4000:], 4000)
    assert error(last, Reference(folder).logits(ids)[-1:]) < 1e-3
    assert not any(event.self_cpu_memory_usage for event in step.events())
