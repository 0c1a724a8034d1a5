"""What a model's files say of its decoding is honoured, or refused by name at start."""

import json
import shutil

import pytest
from transformers import GenerationConfig

from tests.support import gguf_files
from tests.support.reference import Reference
from tests.support.scripted import scripted_info
from tests.support.servers import tokens_of
from tokenwire import FinishReason
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.interface import Bans
from tokenwire_backends.llama_cpp import backend as llama_cpp
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.vllm.sampling import check_bans
from tokenwire_server.core.errors import StartupError
from tokenwire_server.core.types import Defaults
from tokenwire_server.preprocess.defaults import defaults_in_force

PROMPT, LENGTH = "Good morning", 16


def copy_with(folder, target, name="generation_config.json", **values):
    path = shutil.copytree(folder, target) / name
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return target


def decoding(folder):
    return Checkpoint(LoadOptions(model=str(folder))).decoding


@pytest.fixture(scope="module")
def plain(tiny_model):
    return Reference(tiny_model())


@pytest.fixture(scope="module")
def bans(plain):
    """Give bans of every kind, each of which changes the answer that the earlier ones leave."""
    ids, values = plain.ids(PROMPT), {}

    def answer():
        return plain.greedy(ids, LENGTH, **values)

    values["suppress_tokens"] = answer()[1:2]
    values["begin_suppress_tokens"] = answer()[:1]
    values["bad_words_ids"] = [[ids[-1], answer()[0]]]
    for part in (slice(2, 3), slice(7, 10)):
        values["bad_words_ids"] = [*values["bad_words_ids"], answer()[part]]
    return values


def test_bans_are_those_of_the_library_in_a_resumed_stream_too(engines, tiny_model, bans, tmp_path):
    engines.require("transformers")
    folder = copy_with(tiny_model(), tmp_path / "model", **bans, do_sample=False)
    with engines.serve("transformers", folder, "--threads=1") as server:
        chunks = list(server.client.generate(PROMPT, max_tokens=LENGTH))
        tokens = tokens_of(chunks)
        Reference(folder).assert_greedy(PROMPT, tokens, LENGTH)
        for cut in (1, 8, 9):
            resume = {"resume_token": chunks[0].start.resume_token, "token_ids": tokens[:cut]}
            rest = tokens_of(server.client.generate(PROMPT, max_tokens=LENGTH, resume=resume))
            assert rest == tokens[cut:]


@pytest.mark.parametrize("backend", ["transformers", "vllm", "exllamav2"])
def test_defaults_stops_and_single_bans_on_each_engine(
    engines, tiny_model, plain, tmp_path, backend
):
    if backend not in engines.names:
        pytest.skip(f"--backends leaves out {backend}")
    ids = plain.ids(PROMPT)
    first, second, *_ = plain.greedy(ids, LENGTH)
    values = {"suppress_tokens": [first], "bad_words_ids": [[second]], "do_sample": False}
    tokens = plain.greedy(ids, LENGTH, suppress_tokens=[first, second])
    pieces = [piece.strip("▁") for piece in plain.tokenizer.convert_ids_to_tokens(tokens)]
    stop = max(filter(str.isalpha, pieces[3:]), key=len)
    values |= {"stop_strings": stop, "presence_penalty": 0.5, "max_new_tokens": 3}
    with engines.serve(backend, copy_with(tiny_model(), tmp_path / "model", **values)) as server:
        assert server.client.get_model().defaults.sampling.presence_penalty == 0.5
        assert len(server.client.complete(PROMPT).token_ids) == 3
        answer = server.client.complete(PROMPT, max_tokens=LENGTH, presence_penalty=0, stop="野")
    assert answer.finish_reason == FinishReason.FINISH_REASON_STOP_SEQUENCE
    assert list(answer.token_ids) == tokens[: pieces.index(stop) + 1]


@pytest.mark.parametrize(
    "values",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"typical_p": 0.9},
        {"sequence_bias": [[[5], -2.0]]},
        {"forced_bos_token_id": 0},
        {"min_length": 20},
        {"token_healing": True},
        {"suppress_tokens": ["<s>"]},
        {"bad_words_ids": [5, 6]},
        {"stop_strings": 7},
    ],
    ids=str,
)
def test_a_key_that_is_not_applied_is_refused(tiny_model, tmp_path, values):
    with pytest.raises(LoadError, match=next(iter(values))):
        decoding(copy_with(tiny_model(), tmp_path / "model", **values))


def test_the_librarys_defaults_and_unknown_keys_are_inert(tiny_model, tmp_path):
    spelled_out = GenerationConfig._get_default_generation_params() | {"chat_format": "chatml"}
    assert decoding(copy_with(tiny_model(), tmp_path / "model", **spelled_out)).bans == Bans()


def test_an_old_folder_keeps_these_keys_in_its_configuration(tiny_model, tmp_path):
    values = {"bad_words_ids": [[7], [2]], "do_sample": False, "top_k": 50, "top_p": 0.9}
    folder = copy_with(tiny_model(), tmp_path / "model", "config.json", **values)
    (folder / "generation_config.json").unlink()
    read = decoding(folder)
    assert (read.bans.ids, read.sampling_defaults) == ({7}, {"top_p": 0.9})


def test_other_bans_give_another_fingerprint(tiny_model, tmp_path):
    engine = ("context_length", "max_concurrent", "capabilities", "device", "quantization")
    banning = copy_with(tiny_model(), tmp_path / "model", suppress_tokens=[7])
    ours, theirs = (
        Checkpoint(LoadOptions(model=str(folder))).info(**dict.fromkeys(engine), versions={})
        for folder in (tiny_model(), banning)
    )
    assert ours.fingerprint != theirs.fingerprint


def test_a_default_out_of_range_is_refused_unless_the_operator_replaces_it(scripted):
    own = {"sampling_defaults": {"top_p": 7, "top_k": -1}}
    with pytest.raises(StartupError, match=r"top_p=7 .* --default top_p=VALUE"):
        defaults_in_force(Defaults(), scripted_info(**own))
    _, server = scripted(**own, settings={"default": ("top_p=0.5",)})
    sampling = server.client.get_model().defaults.sampling
    assert (sampling.top_p, sampling.top_k) == (0.5, 0)


@pytest.mark.parametrize(
    ("banned", "name"),
    [
        (Bans(first_ids=frozenset({5})), "begin_suppress_tokens"),
        (Bans(sequences=((5, 6),)), "bad_words_ids"),
        (Bans(ids=frozenset(range(2000))), "suppress_tokens"),
    ],
)
def test_vllm_refuses_the_bans_that_it_cannot_apply(banned, name):
    with pytest.raises(LoadError, match=name):
        check_bans("model", banned)


def gguf_with(tiny_model, tmp_path, metadata):
    return gguf_files.save_llama(shutil.copytree(tiny_model(), tmp_path / "model"), metadata)


def test_a_ggufs_suppressed_tokens(engines, tiny_model, plain, tmp_path):
    engines.require("llama-cpp")
    suppressed = plain.greedy(plain.ids(PROMPT), LENGTH)[:3]
    path = gguf_with(tiny_model, tmp_path, {"tokenizer.ggml.suppress_tokens": suppressed})
    with engines.serve("llama-cpp", path, "--threads=1") as server:
        answer = server.client.complete(PROMPT, temperature=0, max_tokens=LENGTH)
    plain.assert_greedy(PROMPT, answer.token_ids, LENGTH, suppress_tokens=suppressed)


@pytest.mark.parametrize(
    "values",
    [{"mirostat": 2}, {"xtc_probability": 0.5}, {"penalty_last_n": 64, "penalty_repeat": 1.1}],
    ids=str,
)
def test_a_ggufs_sampler_that_is_not_applied_is_refused(tiny_model, tmp_path, values):
    metadata = {f"general.sampling.{key}": value for key, value in values.items()}
    with pytest.raises(LoadError, match=next(iter(metadata))):
        llama_cpp.load_model(LoadOptions(model=str(gguf_with(tiny_model, tmp_path, metadata))))
