"""`--quantize int8` through a real server, against plain transformers in float32."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import tiny_models
from tests.support.reference import Reference, user
from tests.support.schemas import SMALL, WORD, record
from tests.support.servers import ServerProcess, refused, tokens_of
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.backend import load_model
from tools import artifacts
from tools.workspace import ROOT

FLAGS = ("--quantize=int8", "--device=cpu")
STORY = "Once upon a time"
IDS = list(range(300, 340))


@pytest.fixture(scope="module")
def server():
    with ServerProcess(artifacts.hub_model(), *FLAGS, "--context-length=640") as server:
        yield server


def peak_of_loading(model):
    with ServerProcess(model, *FLAGS, "--context-length=32", "--cache-tokens=32") as server:
        assert server.client.get_model().execution_path == "compiled"
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


def test_it_is_part_of_the_model_and_its_fingerprint(server, real_server):
    plain = real_server("transformers").client
    model = server.client.get_model()
    assert (model.quantization, model.execution_path) == ("int8", "compiled")
    assert model.fingerprint != plain.get_model().fingerprint
    token = plain.complete(STORY, max_tokens=1).choices[0].start.resume_token
    with refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE"):
        server.client.complete(STORY, max_tokens=1, resume={"resume_token": token})


def test_concurrent_answers_stay_with_float32(server, reference):
    prompts = [reference.ids(user(f"Tell me about {topic}.")) for topic in ("bees", "Rome", "C")]
    with ThreadPoolExecutor(len(prompts)) as pool:
        options = {"temperature": 0, "max_tokens": 40}
        answers = pool.map(lambda ids: server.client.complete(tokens=ids, **options), prompts)
    for ids, answer in zip(prompts, answers, strict=True):
        reference.assert_nearly_greedy(ids, answer.token_ids)


def test_logprobs_stay_with_float32(server, reference):
    ids = reference.ids((ROOT / "LICENSE").read_text())[:400]
    chunks = server.client.generate(tokens=ids, max_tokens=1, prompt_logprobs=0)
    actual = [entry.logprob for chunk in chunks for entry in chunk.prompt_logprobs][-399:]
    expected = torch.from_numpy(reference.logits(ids)).log_softmax(-1)[range(399), ids[1:]]
    assert np.abs(actual - expected.numpy()).mean() < 0.06


def test_a_constraint_holds(server):
    schema = record(fruit=WORD, count=SMALL)
    answer = server.client.complete("Three apples:", json_schema=schema, seed=1, max_tokens=100)
    jsonschema.validate(json.loads(answer.text), schema)


def test_a_stream_resumes(server):
    options = {"temperature": 1.2, "suppress_eos": True, "max_tokens": 30}
    whole = server.client.complete(STORY, **options)
    held = {"resume_token": whole.choices[0].start.resume_token, "token_ids": whole.token_ids[:9]}
    assert tokens_of(server.client.generate(STORY, resume=held, **options)) == whole.token_ids[9:]


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it keeps no peak of memory")
def test_no_float_copy_of_the_model_is_ever_resident(tiny_model):
    # The weights take 139 MB as int8, 269 MB as they are stored, and 538 MB as float32.
    assert peak_of_loading(artifacts.hub_model()) - peak_of_loading(tiny_model()) < 139e6 + 200e6


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it keeps no peak of memory")
def test_experts_are_packed_one_at_a_time(tiny_model, sentencepiece_folder, tmp_path):
    config = AutoConfig.from_pretrained(small := tiny_model("qwen3_moe"))
    config.num_hidden_layers, config.num_experts, config.moe_intermediate_size = 1, 128, 2048
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.copy_(torch.randn(weight.shape[-2:]) / 16)
    model.save_pretrained(shutil.copytree(sentencepiece_folder, tmp_path / "model"))
    # The experts take 208 MB as int8, and 403 MB as they are stored.
    assert peak_of_loading(tmp_path / "model") - peak_of_loading(small) < 208e6 + 100e6


def test_loras_and_soft_prompts_share_a_batch(tiny_model, tmp_path):
    paths = {
        kind: tiny_models.save_adapter(tmp_path / kind, tiny_model(), kind, seed=0)
        for kind in ("soft", "lora")
    }
    adapters = [f"--adapter={name}={path}" for name, path in paths.items()]
    names, options = ["soft", "", "lora"], {"temperature": 0, "max_tokens": 20}
    with ServerProcess(tiny_model(), *FLAGS, *adapters) as server, ThreadPoolExecutor(3) as pool:

        def ask(name):
            return server.client.complete(tokens=IDS[:5], adapter=name, **options).token_ids

        alone, together = list(map(ask, names)), list(pool.map(ask, names))
    assert len(set(map(tuple, alone))) == 3
    for name, tokens in zip(names * 2, alone + together, strict=True):
        Reference(tiny_model(), adapter=paths.get(name)).assert_nearly_greedy(IDS[:5], tokens)


@pytest.mark.parametrize(
    ("architecture", "path"),
    [
        *(
            (name, "compiled")
            for name in ("gemma3_text", "gpt2", "olmo", "mixtral", "qwen3_5_text", "mamba")
        ),
        *((name, "serial") for name in ("bloom", "rwkv")),
    ],
)
def test_any_decoder_on_any_path(tiny_model, caplog, architecture, path):
    # Each token takes both experts, since rounding could choose another in a near tie.
    folder = tiny_model(
        architecture, **{"num_local_experts": 2} if architecture == "mixtral" else {}
    )
    loaded = load_model(LoadOptions(model=str(folder), quantize="int8", device="cpu"))
    assert loaded.info.execution_path == path
    warnings = " ".join(
        record.message for record in caplog.records if record.levelname == "WARNING"
    )
    assert "cannot take the compiled path" in warnings if path == "serial" else not warnings
    actual = loaded.loop.runner.model.forward([Segment(0, 0, IDS, 40, block_table=range(3))])
    expected = Reference(folder).logits(IDS)
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert 1e-4 < np.median(errors) < 0.06


def test_what_cannot_be_quantized(tiny_model, tmp_path):
    config = shutil.copytree(tiny_model(), tmp_path / "model") / "config.json"
    quantized = {"quantization_config": {"quant_method": "gptq"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | quantized))
    with pytest.raises(LoadError, match="needs float weights, and these are gptq"):
        load_model(LoadOptions(model=str(config.parent), quantize="int8"))
