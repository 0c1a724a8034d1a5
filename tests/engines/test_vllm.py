"""The sizes, limits and processes specific to vLLM. `make test-vllm` runs these tests."""

import json
import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file
from transformers import BertConfig, Idefics3Config, MistralConfig, WhisperConfig

from tests.support import mistral_files, tiny_models
from tests.support.reference import Reference, user
from tests.support.servers import TIMEOUT, eventually, refused, run_command
from tokenwire import FinishReason
from tools.engine_environments import VLLM_VARIABLES, engine_python


@pytest.fixture(scope="module", autouse=True)
def _needs_vllm(engines):
    if "vllm" not in engines.names:
        pytest.skip("vLLM has an environment of its own: run `make test-vllm`")


@pytest.fixture
def server(engines, tiny_model):
    with engines.serve("vllm", tiny_model()) as server:
        yield server


@pytest.fixture(scope="module")
def configured(engines, tiny_model, sentencepiece_folder, tmp_path_factory):
    """Give the report of `programs/vllm_config.py` for a model with a window of 131,072 tokens."""
    model = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("long") / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**17}))
    others = model.parent / "others"
    for config in [
        MistralConfig(architectures=["MistralForCausalLM"], vocab_size=tiny_models.VOCAB_SIZE),
        BertConfig(architectures=["BertModel"]),
        WhisperConfig(architectures=["WhisperForConditionalGeneration"]),
    ]:
        folder = shutil.copytree(sentencepiece_folder, others / config.model_type)
        config.save_pretrained(folder)
        (folder / "model.safetensors").symlink_to(model / "model.safetensors")
    mistral_files.save_tekken(others / "mistral", tiny_models.VOCAB_SIZE)
    python = sys.executable if engines.gpu else engine_python("vllm")
    program = Path(__file__).with_name("programs") / "vllm_config.py"
    result = run_command(program, model, others, command=[python], env=VLLM_VARIABLES)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def workers(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    assert children
    return children


def engine_core(children):
    [engine] = [child for child in children if "EngineCore" in " ".join(child.cmdline())]
    return engine


def assert_all_end(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(is_gone, processes)))


def test_vllm_reports_no_usage(engines, tmp_path, monkeypatch):
    """The probe asks vLLM inside the server's process, and starts no engine that could report."""
    for name in ("VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "DO_NOT_TRACK"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "probe.py").write_text(
        "from vllm.usage.usage_lib import is_usage_stats_enabled\n"
        "raise RuntimeError(f'reports: {is_usage_stats_enabled()}')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    command = (sys.executable if engines.gpu else engine_python("vllm"), "-m", "tokenwire", "serve")
    flags = ("--backend=python", "--loop-text=delta", "--listen=127.0.0.1:0")
    env = {"VLLM_CONFIG_ROOT": str(tmp_path)}  # A file there could turn the reports off too.
    result = run_command("probe:loop", *flags, command=command, env=env)
    assert "reports: False" in result.stderr


def test_the_default_batch_sizes_are_those_of_vllm_serve(configured):
    sizes = configured["sizes"]
    for device, both in sizes.items():
        assert both["ours"] == both["theirs"], device
    assert (sizes["H100"]["ours"], sizes["A100"]["ours"]) == ([1024, 8192], [256, 2048])


def test_the_operators_batch_sizes_hold(configured):
    assert configured["given sizes"] == [5, 300]


def test_each_data_parallel_rank_adds_its_slots(configured):
    assert configured["slots"]["two ranks"] == 2 * configured["slots"]["one rank"]


def test_only_the_default_context_is_cut_to_fit_the_cache(configured):
    assert configured["contexts"] == {
        "large cache": 32_768,
        "small cache": 4096,
        "flag": "refused",
        "engine argument": "refused",
        "flag above the cap": 65_536,
    }


def test_two_engines_do_not_share_their_unseeded_draws(configured):
    first, second = configured["engine seeds"]
    assert first != second


def test_more_slots_by_default_reserve_no_more_memory_for_adapters(configured):
    assert configured["loras"] == [3, 16, 32]


def test_a_neutral_job_turns_on_no_stage_of_its_sampler(configured):
    assert set(configured["changed sampling fields"]) == {"max_tokens", "ignore_eos", "detokenize"}


def test_vllm_judges_which_kinds_of_model_it_serves(configured):
    kinds = configured["kinds"]
    assert "is a pooling model (BertModel)" in kinds["bert"]
    assert "is an encoder-decoder model" in kinds["whisper"]


def test_tekken_beside_tokenizer_json_with_mistral_common_installed(configured, tiny_model):
    theirs = Reference(tiny_model()).tokenizer.encode("Good morning", add_special_tokens=False)
    assert configured["kinds"]["mistral"] == theirs


def assert_an_integer_ends_on(client, token, **options):
    """Unless the answer may end on `token`, the bias makes it a row of sevens."""
    [*_, seven] = client.tokenize("7").token_ids
    options |= {"logit_bias": {token: 100, seven: 50}, "temperature": 0, "max_tokens": 5}
    answer = client.complete("Good", json_schema={"type": "integer"}, **options)
    assert answer.text == "7"
    return answer.finish_reason


def test_a_multimodal_checkpoint_with_two_ends_of_turn(engines, tiny_model, tmp_path):
    """vLLM's other vision models import torchvision, which its CPU environment lacks."""
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    Idefics3Config(
        architectures=["Idefics3ForConditionalGeneration"],
        text_config=json.loads((folder / "config.json").read_text()),
        image_token_id=600,
        pad_token_id=0,
    ).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    weights = {name.replace("model.", "model.text_model."): w for name, w in weights.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 1]}))
    with engines.serve("vllm", folder) as server:
        answer = server.client.complete(messages=user("Hi"), temperature=0, max_tokens=8)
        assert assert_an_integer_ends_on(server.client, 1) == FinishReason.FINISH_REASON_EOS
        assert_an_integer_ends_on(server.client, 0, stop_token_ids=[0])
    Reference(tiny_model()).assert_greedy(user("Hi"), answer.token_ids, 8)


def test_mistrals_own_format(engines, tiny_model, tmp_path):
    folder = mistral_files.save_native(tmp_path / "native", tiny_model())
    with engines.serve("vllm", folder) as server:
        prompt = list(server.client.tokenize(messages=user("Good all")).token_ids)
        answer = server.client.complete(messages=user("Good all"), temperature=0, max_tokens=8)
        assert_an_integer_ends_on(server.client, 4, stop_token_ids=[4])
    assert prompt == [1, 3, 636, 639, 4]  # <s>[INST]Good all[/INST]
    Reference(tiny_model()).assert_greedy(prompt, answer.token_ids, 8)


def test_values_beyond_its_sampler_are_refused_by_name(real_server):
    for name in ("temperature", "presence_penalty"):
        with refused("UNIMPLEMENTED", "UNSUPPORTED", f"sampling.{name}") as caught:
            real_server("vllm").client.complete("Hi", **{name: 2.5})
        assert "vllm backend" in caught.value.message


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_workers_are_spawned_and_none_outlives_the_server(server, ending):
    children = workers(server)
    port = int(server.target.rpartition(":")[2])
    for child in children:
        # A fork would hold a copy of the listening socket.
        assert port not in [socket.laddr.port for socket in child.net_connections("tcp")]
    getattr(server.process, ending)()
    assert server.process.wait(TIMEOUT) == (0 if ending == "terminate" else -9)
    assert_all_end(children)


def test_a_dead_engine_is_reported_even_while_idle(server):
    children = workers(server)
    engine_core(children).kill()
    assert server.process.wait(TIMEOUT) == 1
    assert "the engine has died" in server.log
    assert_all_end(children)


def test_a_frozen_engine_is_noticed_and_killed(engines, tiny_model):
    with engines.serve("vllm", tiny_model(), "--watchdog-seconds=10") as server:
        children = workers(server)
        engine_core(children).suspend()
        with refused("UNAVAILABLE", "ENGINE_DEAD"):
            list(server.client.generate("Hi"))
        assert server.process.wait(TIMEOUT) == 1
        assert "frozen" in server.log
        assert_all_end(children)


def test_other_overrides_of_the_configuration_are_another_model(engines, tiny_model):
    request = {"prompt": "Good morning", "temperature": 0, "max_tokens": 6, "suppress_eos": True}
    with engines.serve("vllm", tiny_model()) as plain:
        whole = plain.client.complete(**request)
    held = {"resume_token": whole.choices[0].start.resume_token, "token_ids": whole.token_ids[:3]}
    overrides = '--engine-arg=hf_overrides={"rms_norm_eps": 0.1}'
    with (
        engines.serve("vllm", tiny_model(), overrides) as other,
        refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE", "resume"),
    ):
        other.client.complete(**request, resume=held)
