"""Recurrent, sliding-window and GLM models through a real server, with concurrent callers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import gguf_files, tiny_models
from tests.support.reference import Reference
from tests.support.servers import ServerProcess

OPENING = [1, *range(300, 330)]
# They share an opening, differ in length, and outnumber the slots.
PROMPTS = [OPENING + list(range(400 + n, 400 + 4 * n)) for n in range(6)]
OPTIONS = {"temperature": 0, "max_tokens": 16}


def answers(model):
    """Each prompt's tokens, first one after another and then all at once."""
    with ServerProcess(model, "--max-concurrent=4", "--threads=1") as server:

        def ask(ids):
            return server.client.complete(tokens=ids, **OPTIONS).token_ids

        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            return [*map(ask, PROMPTS), *pool.map(ask, PROMPTS)]


@pytest.mark.parametrize("architecture", ["rwkv", "mistral", "glm4"])
def test_transformers_equals_its_own_generation(tiny_model, architecture):
    reference = Reference(tiny_model(architecture))
    assert answers(tiny_model(architecture)) == [reference.greedy(ids, 16) for ids in PROMPTS] * 2


def test_rwkv_on_llama_cpp_equals_its_own_generation(tmp_path, sentencepiece_folder):
    from llama_cpp import Llama

    path = gguf_files.save_rwkv6(
        tmp_path / "rwkv.gguf", sentencepiece_folder, tiny_models.VOCAB_SIZE
    )

    def cold_run(ids):
        tokens = []
        for token in Llama(str(path), verbose=False).generate(ids, temp=0, repeat_penalty=1):
            tokens.append(token)
            if token == 2 or len(tokens) == 16:
                return tokens
        raise AssertionError("the library stopped early")

    expected = list(map(cold_run, PROMPTS))
    assert len(set(map(tuple, expected))) == len(PROMPTS)
    assert answers(path) == expected * 2


def test_a_sliding_window_on_llama_cpp_shares_only_what_it_still_holds(
    tmp_path, sentencepiece_folder
):
    path = gguf_files.save_gemma3(tmp_path / "g.gguf", sentencepiece_folder, tiny_models.VOCAB_SIZE)
    # The cache is so small that llama.cpp soon reuses cells that have slid out of the window.
    flags = ("--context-length=200", "--cache-tokens=256", "--threads=1")
    requests = [(ids, length) for length in (2, 150, 150, 16) for ids in PROMPTS]

    def run(*switches):
        with ServerProcess(path, *flags, *switches) as server:
            return [
                server.client.complete(tokens=ids, temperature=0, min_tokens=n, max_tokens=n)
                for ids, n in requests
            ]

    shared, cold = run(), run("--no-prefix-cache", "--no-speculation")
    assert [answer.token_ids for answer in shared] == [answer.token_ids for answer in cold]
    assert any(answer.usage.cached_tokens for answer in shared)
