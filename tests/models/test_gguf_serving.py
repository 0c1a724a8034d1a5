"""GGUF files through a real server: which engine gets one, its answers, and its cached program."""

import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support import gguf_files
from tests.support.gguf_converter import converter
from tests.support.gguf_variants import VARIANTS, quantize, rewrite, save_variant
from tests.support.llama_cpp_reference import plain_logprobs
from tests.support.reference import Reference, user
from tests.support.servers import TIMEOUT, ServerProcess, tokens_of
from tests.support.tiny_models import VOCAB_SIZE
from tokenwire import TokenwireError
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.transformers.gguf import backend
from tools import artifacts

PROMPT = list(range(300, 330))
TRACING = "compiling the model"


@pytest.fixture(scope="module")
def file_of(tmp_path_factory, sentencepiece_folder):
    folder = tmp_path_factory.mktemp("gguf")
    with converter() as convert:

        def file_of(name):
            if not (folder / name).exists():
                save_variant(folder / name, sentencepiece_folder, VARIANTS[name])
                convert(folder / name, **VARIANTS[name].flags)
            return (folder / name).with_suffix(".gguf")

        yield file_of


def serve(path, *flags, **options):
    return ServerProcess(path, "--threads=1", *flags, **options)


def answer(server, prompt=PROMPT, length=8):
    options = {"temperature": 1, "seed": 1, "logprobs": 5, "suppress_eos": True}
    return server.client.complete(tokens=prompt, max_tokens=length, **options)


def errors(completion, expected_rows):
    """Return how far each token's logprobs are from a reference, as a share of its spread."""
    return [
        max(abs(each.logprob - row[each.token_id]) for each in entry.alternatives) / row.std()
        for entry, row in zip(completion.logprobs, expected_rows, strict=True)
    ]


def errors_beside_llama_cpp(server, path, length=8):
    with plain_logprobs(path) as logprobs:
        return errors(own := answer(server, length=length), logprobs(PROMPT, own.token_ids))


def engine_of(server):
    return (model := server.client.get_model()).backend, model.execution_path


def holds_torch(server):
    return any("libtorch" in each.path for each in psutil.Process(server.process.pid).memory_maps())


# Between them, these have every operator, a router, and both kinds of table.
@pytest.mark.parametrize("name", ["qwen35-experts", "gemma4-e2b", "gpt-oss", "granite-4-h-tiny"])
def test_a_saved_program_gives_llama_cpps_answer_without_torch(file_of, name):
    with serve(path := file_of(name)) as server:
        assert engine_of(server) == ("transformers", "compiled")
        # The answer is so long that layers with a window reuse the blocks that they have freed.
        assert max(errors_beside_llama_cpp(server, path, length=40)) < 0.01
        assert not holds_torch(server)


def test_long_rope_takes_the_factors_of_each_sequences_own_length(file_of):
    path = file_of("phi4-long-factors")
    reference = Reference(path.with_suffix(""))
    window = reference.model.config.original_max_position_embeddings
    with serve(path) as server:
        assert server.client.get_model().context_length > window
        own = answer(server, prompt := list(range(300, 296 + window)))
    ids = [*prompt, *own.token_ids]
    rows = np.array([reference.logits(ids[:n])[-1] for n in range(len(prompt), len(ids))])
    assert max(errors(own, rows - np.logaddexp.reduce(rows, 1, keepdims=True))) < 0.01


def test_a_later_start_traces_nothing_until_the_file_changes(file_of, tmp_path):
    path = Path(shutil.copy(file_of("llama-2"), tmp_path))
    with serve(path) as first, serve(path, "--context-length=64") as second:
        assert (TRACING in first.log, TRACING in second.log) == (True, False)
        assert answer(first).logprobs == answer(second).logprobs
    # The program holds the norms, so one that was kept would give the old answer.
    norm = {"output_norm.weight": np.linspace(-1, 1, 256, dtype=np.float32)}
    before = path.stat()
    rewrite(file_of("llama-2"), tmp_path / "new.gguf", tensors=norm).rename(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with serve(path) as server:
        assert max(errors_beside_llama_cpp(server, path)) < 0.001


def test_each_type_of_cache_has_a_program_of_its_own(file_of):
    path, answers = quantize(file_of("llama-2"), "Q8_0"), []
    for flags, held in (((), "int8"), (["--kv-dtype=float16"], "float16")):
        with serve(path, *flags) as server:
            assert TRACING in server.log
            assert f"the KV cache holds {held}" in server.log
            assert not holds_torch(server)
            assert max(errors_beside_llama_cpp(server, path)) < 0.2
            answers.append(answer(server).logprobs)
    assert answers[0] != answers[1]


def test_a_file_that_is_swapped_during_a_first_start_leaves_no_program(
    file_of, tmp_path, monkeypatch
):
    norm = {"output_norm.weight": np.linspace(-1, 1, 256, dtype=np.float32)}
    first, link, trace = file_of("llama-2"), tmp_path / "m.gguf", backend._trace

    def point_at(target):
        link.unlink(missing_ok=True)
        link.symlink_to(target)

    def swap_and_trace(*arguments):
        point_at(rewrite(first, tmp_path / "second.gguf", tensors=norm))
        return trace(*arguments)

    point_at(first)
    monkeypatch.setattr(backend, "_trace", swap_and_trace)
    with pytest.raises(LoadError, match=r"m\.gguf changed while it was loading"):
        backend.create(LoadOptions(model=str(link), threads=1))
    point_at(first)
    with serve(link) as server:
        assert max(errors_beside_llama_cpp(server, first)) < 0.001


@pytest.mark.parametrize("kind", ["gguf", "checkpoint"])
def test_writing_into_the_weights_ends_the_server_before_a_wrong_token(file_of, tmp_path, kind):
    if kind == "gguf":
        model = weights = Path(shutil.copy(file_of("llama-2"), tmp_path))
    else:
        model = shutil.copytree(file_of("llama-2").with_suffix(""), tmp_path / "model")
        weights = model / "model.safetensors"
    with serve(model) as server:
        with weights.open("r+b") as file:
            file.seek(-4096, os.SEEK_END)
            file.write(bytes(4096))
        with pytest.raises(TokenwireError, match="engine"):
            next(chunk for chunk in server.client.generate(tokens=PROMPT) if chunk.token_ids)
        assert server.process.wait(TIMEOUT) == 1
        assert f"{weights.name} was written to" in server.log


@pytest.mark.parametrize("cut", ["model", "draft"])
def test_a_file_that_is_cut_short_ends_the_server_with_its_name(file_of, tmp_path, cut):
    files = {n: shutil.copy(file_of("llama-2"), tmp_path / f"{n}.gguf") for n in ("model", "draft")}
    with serve(files["model"], "--draft-model", files["draft"]) as server:
        files[cut].write_bytes(b"")
        with pytest.raises(TokenwireError, match="engine"):
            server.client.complete(tokens=PROMPT, max_tokens=4)
        assert server.process.wait(TIMEOUT) == 1
        assert f"{cut}.gguf was written to" in server.log


def test_renaming_over_a_served_file_changes_no_answer(file_of, tmp_path):
    with serve(path := Path(shutil.copy(file_of("llama-2"), tmp_path))) as server:
        Path(shutil.copy(file_of("gpt-oss"), tmp_path)).rename(path)
        assert max(errors_beside_llama_cpp(server, file_of("llama-2"))) < 0.001


def test_a_split_file_in_mixed_types(file_of, tmp_path):
    whole = quantize(file_of("llama-2"), "Q4_K_M")
    with serve(gguf_files.split(whole, tmp_path / "m.gguf")) as server:
        assert engine_of(server) == ("transformers", "compiled")
        assert np.median(errors_beside_llama_cpp(server, whole)) < 0.15


def test_a_real_4_bit_file_is_right_and_resumes_on_either_engine():
    path, chat = artifacts.gguf_model("q4_k_m"), user("What is the capital of France?")
    options = {"messages": chat, "temperature": 0, "max_tokens": 7}
    with serve(path) as ours, serve(path, "--backend=llama-cpp") as theirs:
        assert engine_of(ours) == ("transformers", "compiled")
        assert ours.client.get_model().quantization == "Q4_K_M"
        for began, other in ((ours, theirs), (theirs, ours)):
            whole = list(began.client.generate(**options))
            assert began.client.detokenize(tokens_of(whole)) == "The capital of France is Paris."
            held = {"resume_token": whole[0].start.resume_token, "token_ids": tokens_of(whole)[:3]}
            assert tokens_of(other.client.generate(resume=held, **options)) == tokens_of(whole)[3:]


@pytest.mark.parametrize("case", ["architecture", "type", "key", "option"])
def test_llama_cpp_gets_what_our_kernels_cannot_serve(
    file_of, case, tmp_path, sentencepiece_folder, fails_to_start
):
    path, flags = file_of("llama-2"), []
    if case == "architecture":
        path = gguf_files.save_rwkv6(tmp_path / "m.gguf", sentencepiece_folder, VOCAB_SIZE)
        why = "it has the architecture rwkv6"
    elif case == "type":
        path, why = quantize(path, "IQ3_S"), "type number 21"
    elif case == "key":  # Only the process that traces the model finds this.
        path, why = rewrite(path, tmp_path / "m.gguf", {"llama.novelty": 2}), "llama.novelty"
    else:
        flags, why = ["--engine-arg=n_ubatch=64"], "it is given --engine-arg"
    with serve(path, *flags) as server:
        assert engine_of(server) == ("llama-cpp", "")
        assert len([line for line in server.log.splitlines() if why in line]) == 1
        assert np.median(errors_beside_llama_cpp(server, path)) < 0.15
    refusal = fails_to_start(path, *flags, "--backend=transformers")
    assert why in refusal
    assert refusal.endswith("use --backend llama-cpp")
