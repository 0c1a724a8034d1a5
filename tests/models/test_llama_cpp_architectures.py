"""Each architecture of which llama.cpp can write a tiny model, against its own plain decoding."""

import gc
import random
import shutil
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.support.llama_cpp_reference import plain_logprobs
from tests.support.servers import ServerThread
from tokenwire_backends import LoadError, LoadOptions, Segment
from tokenwire_backends.llama_cpp.backend import create, load_model
from tokenwire_backends.llama_cpp.bindings import Model
from tools import artifacts

OUTCOMES = tomllib.loads(Path(__file__).with_name("llama_cpp_architectures.toml").read_text())
REFUSED = OUTCOMES.pop("refused")
SERVED = {name: kind for kind, names in OUTCOMES.items() for name in names}
FLOAT32 = {"type_k": "f32", "type_v": "f32", "flash_attn_type": "disabled"}
END = 2


def text(seed, length):
    return random.Random(seed).choices(range(3, 100), k=length)


# Each prompt leaves the one before it 4 tokens from its end. The models' window is 32 tokens.
FIRST = text(0, 70)
SECOND = FIRST[:66] + text(1, 20)
THIRD = SECOND[:82] + text(2, 20)
# What the second and third find cached. A checkpoint lies 9 tokens before a raw prompt's end.
CACHED = {"attention": [66, 82], "sliding-window": [66, 82], "recurrent": [61, 77]}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("architectures"), {}
    artifacts.write_tiny_ggufs(folder)
    for path in sorted(folder.iterdir()):
        found.setdefault(path.stem.rpartition("-")[0], []).append(path)
    yield found
    shutil.rmtree(folder)  # They take more than a gigabyte.


def options(path, **others):
    # The cache is large enough for llama.cpp to give sliding-window layers a smaller one.
    defaults = {"threads": 1, "max_concurrent": 3, "cache_tokens": 1024}
    return LoadOptions(model=str(path), **defaults | others)


def ask(server, prompt, **others):
    sampling = {"temperature": 1, "seed": 1, "logprobs": 5, "max_tokens": 4}
    return prompt, server.client.complete(tokens=prompt, **sampling | others)


def errors(reference, answers):
    """Return each token's error in its logprobs, as a share of what another history changes."""
    scale = np.abs(reference(text(9, 60) + FIRST[60:], [1]) - reference(FIRST, [1])).max()
    return [
        max(abs(each.logprob - row[each.token_id]) for each in entry.alternatives) / scale
        for prompt, answer in answers
        for choice in answer.choices
        for entry, row in zip(choice.logprobs, reference(prompt, choice.token_ids), strict=True)
    ]


def test_the_list_has_every_architecture(files):
    assert sorted(files) == sorted([*SERVED, *REFUSED])


@pytest.mark.parametrize("name", REFUSED)
def test_refused_at_start(files, name):
    for path in files[name]:
        with pytest.raises(LoadError, match=REFUSED[name]):
            load_model(options(path))


@pytest.mark.parametrize("name", SERVED)
def test_two_choices_a_shared_prefix_and_a_cancel(files, name):
    def run(path, engine_args):
        with ServerThread(create(options(path, engine_args=engine_args))) as server:
            answers = [ask(server, FIRST, n=2), ask(server, SECOND), ask(server, THIRD)]
            assert [each.usage.cached_tokens for _, each in answers[1:]] == CACHED[SERVED[name]]
            with closing(server.client.generate(tokens=THIRD, max_tokens=150)) as cancelled:
                next(cancelled)
            with ThreadPoolExecutor() as pool:
                prompts = [THIRD + text(3, 9), FIRST[:66] + text(4, 9)]
                return [*answers, *pool.map(lambda prompt: ask(server, prompt), prompts)]

    gc.collect()  # The servers of earlier tests hold their models in reference cycles.
    for path in files[name]:
        if SERVED[name] != "recurrent":
            assert bool(Model(path).sliding_window) == (SERVED[name] == "sliding-window")
        with plain_logprobs(path) as reference:
            assert max(errors(reference, run(path, FLOAT32))) < 0.002
            # The default cache is float16, whose rounding may send a token to another expert.
            assert np.median(errors(reference, run(path, {}))) < 0.02


@pytest.mark.parametrize(
    ("name", "engine_args"),
    [("qwen35", {}), ("mamba2", {}), ("lfm2", {}), ("gemma3", {}), ("gemma3", {"swa_full": True})],
)
def test_16_interleaved_chats_compute_only_their_last_exchange(files, name, engine_args):
    [path] = files[name]
    given = options(path, max_concurrent=None, cache_tokens=None, engine_args=FLOAT32 | engine_args)
    histories, known = [[] for _ in range(16)], [0] * 16

    def take_turn(index, turn):
        histories[index] += [*text(f"{index} {turn}", 16), END]
        # No history has this generation prompt, or the start of the answer.
        prompt = [*histories[index], 100, 101]
        _, answer = ask(server, prompt, stop_token_ids=[END], min_tokens=4)
        assert answer.usage.cached_tokens >= known[index]
        known[index] = len(histories[index])
        histories[index] += [*answer.token_ids[2:], END]
        return prompt, answer

    with ServerThread(create(given)) as server, ThreadPoolExecutor(16) as pool:
        for turn in range(10):
            answers = list(pool.map(take_turn, range(16), [turn] * 16))
    with plain_logprobs(path) as reference:
        assert max(errors(reference, answers)) < 0.002


@pytest.mark.parametrize("name", ["deepseek4", "qwen35", "qwen4exp", "gemma3", "moshi"])
def test_a_copy_outlives_its_source(files, name):
    [path] = files[name]
    with closing(load_model(options(path, engine_args=FLOAT32)).loop) as loop:
        model = loop.runner.model
        model.forward([Segment(0, 0, FIRST[:-1], 0)])
        for slot in (0, 1):
            model.copy(slot, slot + 1, len(FIRST) - 1)
            model.free(slot)
        [logits] = model.forward([Segment(2, len(FIRST) - 1, FIRST[-1:], 1)]).copy()
    with plain_logprobs(path) as reference:
        [expected] = reference(FIRST, [1])
    assert logits - np.logaddexp.reduce(logits) == pytest.approx(expected, abs=1e-3)
