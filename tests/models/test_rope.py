"""Under LongRoPE and YaRN, each request equals plain transformers."""

import asyncio
import re
from functools import partial

import numpy as np
import pytest
import torch

from tests.support import gguf_files, tiny_models
from tests.support.paths import only_path
from tests.support.reference import Reference
from tokenwire_backends import Job, LoadError, LoadOptions, Sampling
from tokenwire_backends.llama_cpp import backend as llama_cpp
from tokenwire_backends.runtime.engine import BatchedBackend
from tokenwire_backends.transformers import backend
from tools import artifacts

SHORT, TOKENS = 32, 12
IDS = list(range(300, 600))
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 32,
    "long_factor": [4.0] * 32,
    "factor": 8.0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture(autouse=True)
def _needs_transformers(engines):
    engines.require("transformers")


@pytest.fixture(scope="module")
def phi(tmp_path_factory, sentencepiece_folder):
    settings = {"rope_parameters": dict(LONG_ROPE), "original_max_position_embeddings": SHORT}
    folder = tmp_path_factory.mktemp("phi")
    return tiny_models.save_model(folder, sentencepiece_folder, "phi3", **settings)


def assert_own_logprobs(reference, ids, tokens, logprobs):
    """Each token comes from a plain forward pass over all that precedes it, with no cache."""
    rows = [reference.logits([*ids, *tokens[:index]])[-1] for index in range(TOKENS)]
    expected = torch.tensor(np.array(rows)).log_softmax(1).max(1)
    assert list(tokens) == expected.indices.tolist()
    np.testing.assert_allclose(logprobs, expected.values, atol=2e-3)


def options(folder, **values):
    return LoadOptions(model=str(folder), device="cpu", threads=1, max_concurrent=4, **values)


def answers(load, *rounds):
    """Run each round of prompts together. Return the model info and the steps of each prompt."""

    async def steps(engine, ids):
        greedy = Sampling(temperature=0)
        job = Job(prompt_ids=tuple(ids), sampling=greedy, max_tokens=TOKENS, logprobs=0)
        return [step async for step in engine.generate(job)]

    async def run():
        await (engine := BatchedBackend(load)).load()
        results = []
        for prompts in rounds:
            results += await asyncio.gather(*(steps(engine, ids) for ids in prompts))
        await engine.close()
        return engine.facts, results

    return asyncio.run(run())


def assert_own_steps(reference, ids, steps):
    tokens = [token for step in steps for token in step.token_ids]
    logprobs = [score.logprob for step in steps for score in step.scores]
    assert_own_logprobs(reference, ids, tokens, logprobs)


@pytest.mark.parametrize("path", ["compiled", "uncompiled", "serial"])
def test_long_rope_follows_each_request_and_not_its_neighbours_or_the_cache(phi, path):
    # The prompts share a prefix. Some stay short, some cross the window, and some start beyond it.
    prompts = [IDS[:length] for length in (10, 21, 26, SHORT, SHORT + 1, 50)]
    with only_path(path):
        load = partial(backend.load_model, options(phi, context_length=128))
        info, results = answers(load, prompts, prompts[::-1])
    assert (info.execution_path, info.context_length) == (path, 128)
    reference = Reference(phi)
    for ids, steps in zip(prompts + prompts[::-1], results, strict=True):
        assert_own_steps(reference, ids, steps)
    if path != "serial":
        assert all(steps[-1].cached_tokens for steps in results[len(prompts) :])


def test_a_server_crosses_the_short_window_with_and_without_a_constraint(engines, phi):
    ids, reference = IDS[: SHORT - 5], Reference(phi)
    with engines.serve("transformers", phi, "--context-length=128", "--threads=1") as server:
        request = {"tokens": ids, "temperature": 0, "max_tokens": TOKENS, "suppress_eos": True}
        complete = server.client.complete
        whole = complete(**request, logprobs=0)
        constrained = complete(tokens=ids, regex="[0-9]{3} of the Work [0-9]{9}")
    logprobs = [each.logprob for each in whole.logprobs]
    assert_own_logprobs(reference, ids, whole.token_ids, logprobs)
    assert re.fullmatch("[0-9]{3} of the Work [0-9]{9}", constrained.text)


def test_long_rope_keeps_to_its_short_window_by_default(phi):
    assert backend.load_model(options(phi)).info.context_length == SHORT


@pytest.mark.parametrize("argument", [None, "rope_scaling", "rope_parameters"])
def test_yarn_lifts_the_window(tmp_path, sentencepiece_folder, argument):
    def save(name, rope):
        rope = {"rope_theta": 5e5} | rope
        settings = {"max_position_embeddings": 64, "rope_parameters": rope}
        return tiny_models.save_model(tmp_path / name, sentencepiece_folder, "qwen3", **settings)

    scaled = save("scaled", YARN)
    folder = save("plain", {"rope_type": "default"}) if argument else scaled
    arguments = {argument: YARN} if argument else {}
    load = partial(backend.load_model, options(folder, context_length=256, engine_args=arguments))
    _, [steps] = answers(load, [IDS[:200]])
    assert_own_steps(Reference(scaled), IDS[:200], steps)
    with pytest.raises(LoadError, match="above the model's window; use 256"):
        backend.load_model(options(folder, context_length=257, engine_args=arguments))


@pytest.mark.parametrize("value", ["yarn", {"rope_type": "yarn"}, {"rope_type": "wool"}], ids=str)
def test_a_bad_scaling_argument_is_refused(tiny_model, value):
    with pytest.raises(LoadError, match="--engine-arg rope_scaling"):
        backend.load_model(options(tiny_model(), engine_args={"rope_scaling": value}))


def test_a_gguf_takes_the_short_factors_in_a_short_context_whatever_its_cache(
    engines, phi, tmp_path
):
    engines.require("llama-cpp")
    artifacts.convert_to_gguf(phi, path := tmp_path / "phi.gguf", "f32")
    load = partial(llama_cpp.load_model, options(path, context_length=SHORT, cache_tokens=512))
    _, [steps] = answers(load, [IDS[:15]])
    assert_own_steps(Reference(phi), IDS[:15], steps)


@pytest.mark.parametrize("in_file", [True, False])
def test_yarn_lifts_the_window_of_a_gguf(engines, tmp_path, sentencepiece_folder, in_file):
    engines.require("llama-cpp")
    settings = {"max_position_embeddings": 64, "rope_parameters": YARN | {"rope_theta": 5e5}}
    folder = tiny_models.save_model(tmp_path / "model", sentencepiece_folder, "llama", **settings)
    metadata = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
    arguments = {} if in_file else {"rope_scaling_type": "yarn", "rope_freq_scale": 0.25}
    path = gguf_files.save_llama(folder, metadata if in_file else None)
    load = partial(llama_cpp.load_model, options(path, context_length=256, engine_args=arguments))
    _, [steps] = answers(load, [IDS[:200]])
    assert_own_steps(Reference(folder), IDS[:200], steps)
