"""The examples for DeepSpeed and FlexGen, against plain transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.reference import user
from tests.support.servers import ServerProcess, ServerThread
from tokenwire import FinishReason
from tokenwire_backends import LoadOptions
from tokenwire_backends.registry import create_backend
from tools import artifacts
from tools.engine_environments import deepspeed_python, deepspeed_variables
from tools.workspace import ROOT

STORY, CHAT = "Once upon a time", user("What is the capital of France?")


def assert_streams_and_ends_rightly(client, reference, tokens_in_a_yield):
    chunks = [chunk for chunk in client.generate(STORY, max_tokens=20) if chunk.text]
    expected = reference.text(reference.greedy(reference.ids(STORY), 20))
    assert "".join(chunk.text for chunk in chunks) == expected
    assert chunks[0].usage.completion_tokens <= 2 * tokens_in_a_yield
    assert (
        client.complete(STORY, max_tokens=3).finish_reason == FinishReason.FINISH_REASON_MAX_TOKENS
    )
    answer = client.complete(messages=CHAT)
    assert answer.text == reference.text(reference.greedy(reference.ids(CHAT), 24))
    assert answer.finish_reason == FinishReason.FINISH_REASON_EOS


class WholeCalls:
    """FlexGen's `generate` on transformers: it returns the prompts too, and pads after `stop`."""

    calls = 0

    def __init__(self, folder):
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def generate(self, inputs, max_new_tokens=32, do_sample=False, temperature=1.0, stop=None):
        WholeCalls.calls += 1
        assert max_new_tokens <= 8
        options = {"max_new_tokens": max_new_tokens, "do_sample": do_sample, "eos_token_id": stop}
        made = self._model.generate(torch.tensor(inputs), **options).numpy()
        missing = len(inputs[0]) + max_new_tokens - made.shape[1]
        return np.pad(made, ((0, 0), (0, missing)), constant_values=77).astype(np.int32)


def load_whole_calls():
    return WholeCalls(folder := artifacts.hub_model()), AutoTokenizer.from_pretrained(folder)


def test_flexgens_loop_with_a_real_model_behind_the_same_call(reference, monkeypatch):
    loop, loader = "examples.flexgen_opt:generate", f"{__name__}:load_whole_calls"
    options = LoadOptions(model=loop, loader=loader, loop_text="cumulative")
    with ServerThread(create_backend("python", options)) as server:
        assert_streams_and_ends_rightly(server.client, reference, 8)
        monkeypatch.setattr(WholeCalls, "calls", 0)
        stream = server.client.generate(STORY, max_tokens=800)
        next(stream), stream.close()
        server.client.complete(STORY, max_tokens=1)
        assert WholeCalls.calls < 10


@pytest.mark.timeout(400)
def test_deepspeed_with_offloaded_parameters(reference, pytestconfig):
    if not pytestconfig.option.deepspeed:
        pytest.skip("DeepSpeed has an environment of its own: run `make test-deepspeed`")
    arguments = ("--backend=python", "--loop-text=cumulative", "--metrics-listen=127.0.0.1:0")
    arguments += (f"--engine-arg=name={artifacts.hub_model()}",)
    started = {"command": (deepspeed_python(), "-m", "tokenwire"), "env": deepspeed_variables()}
    loop = "examples.deepspeed_zero:ZeroEngine.generate"
    with ServerProcess(loop, *arguments, **started, cwd=ROOT) as server:
        assert_streams_and_ends_rightly(server.client, reference, 1)
        # One call runs at a time, so the second would wait for minutes if the first went on.
        stream = server.client.generate("1, 2, 3, 4,", max_tokens=8000)
        next(stream), stream.close()
        assert server.client.complete(STORY, max_tokens=1, timeout=60).text
