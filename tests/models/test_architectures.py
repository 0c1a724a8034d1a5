"""Recurrent, sliding-window and GLM models through a real server, with concurrent callers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import gguf_files, tiny_models
from tests.support.reference import Reference

OPENING = [1, *range(300, 330)]
# The prompts share a prefix, differ in length, and outnumber the slots.
PROMPTS = [OPENING + list(range(400 + n, 400 + 4 * n)) for n in range(6)]
OPTIONS = {"temperature": 0, "max_tokens": 16}
FLAGS = ("--max-concurrent=4", "--context-length=256", "--threads=1")


def answers(server):
    """Return each prompt's tokens, generated first one after another and then all at once."""

    def ask(ids):
        return server.client.complete(tokens=ids, **OPTIONS).token_ids

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return [*map(ask, PROMPTS), *pool.map(ask, PROMPTS)]


@pytest.mark.parametrize("architecture", ["rwkv", "mistral", "glm4"])
def test_transformers_equals_its_own_generation(engines, tiny_model, architecture):
    engines.require("transformers")
    reference = Reference(tiny_model(architecture))
    with engines.serve("transformers", tiny_model(architecture), *FLAGS) as server:
        for ids, tokens in zip(PROMPTS * 2, answers(server), strict=True):
            reference.assert_greedy(ids, tokens, 16)
        fastest = "serial" if architecture == "rwkv" else "gpu" if engines.gpu else "compiled"
        assert server.client.get_model().execution_path == fastest, server.log


def test_rwkv_on_llama_cpp_equals_its_own_generation(engines, tmp_path, sentencepiece_folder):
    engines.require("llama-cpp")
    from llama_cpp import Llama

    path = gguf_files.save_rwkv6(
        tmp_path / "rwkv.gguf", sentencepiece_folder, tiny_models.VOCAB_SIZE
    )

    def cold_run(ids):
        tokens = []
        model = Llama(str(path), n_gpu_layers=-1 if engines.gpu else 0, verbose=False)
        for token in model.generate(ids, temp=0, repeat_penalty=1):
            tokens.append(token)
            if token == 2 or len(tokens) == 16:
                return tokens
        raise AssertionError("the library stopped early")

    expected = list(map(cold_run, PROMPTS))
    assert len(set(map(tuple, expected))) == len(PROMPTS)
    with engines.serve("llama-cpp", path, *FLAGS) as server:
        assert answers(server) == expected * 2


def test_a_sliding_window_on_llama_cpp_shares_only_what_it_still_holds(
    engines, tmp_path, sentencepiece_folder
):
    engines.require("llama-cpp")
    if engines.gpu or engines.flags:
        pytest.skip("two servers give the same tokens only on a CPU, and one needs its cache")
    path = gguf_files.save_gemma3(tmp_path / "g.gguf", sentencepiece_folder, tiny_models.VOCAB_SIZE)
    # The cache is so small that llama.cpp soon reuses KV positions that have left the window.
    flags = ("--context-length=200", "--cache-tokens=256", "--threads=1")
    requests = [(ids, length) for length in (2, 150, 150, 16) for ids in PROMPTS]

    def run(*switches):
        with engines.serve("llama-cpp", path, *flags, *switches) as server:
            return [
                server.client.complete(tokens=ids, temperature=0, min_tokens=n, max_tokens=n)
                for ids, n in requests
            ]

    shared, cold = run(), run("--no-prefix-cache", "--no-speculation")
    assert [answer.token_ids for answer in shared] == [answer.token_ids for answer in cold]
    assert any(answer.usage.cached_tokens for answer in shared)
