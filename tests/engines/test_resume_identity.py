"""A stream goes on only on the weights and the adapter that it began on."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support import gguf_files, tiny_models
from tests.support.scripted import scripted_info
from tests.support.servers import ServerThread, refused
from tokenwire_backends import LoadOptions
from tokenwire_backends.loading.fingerprint import fingerprint_files
from tokenwire_backends.registry import create_backend
from tokenwire_server.app.loading import ModelSetup
from tokenwire_server.preprocess.extensions import Hooks
from tokenwire_server.settings import Settings

REQUEST = {"prompt": "Good morning all", "temperature": 0, "max_tokens": 6, "suppress_eos": True}


def first_half(client, **options):
    whole = client.complete(**REQUEST, **options)
    token = whole.choices[0].start.resume_token
    return {"resume_token": token, "token_ids": whole.token_ids[:3]}, whole.token_ids[3:]


def test_an_adapter_is_matched_by_its_content(engines, tiny_model, tmp_path):
    engines.require("transformers")
    one, two = (
        tiny_models.save_adapter(tmp_path / f"{n}", tiny_model(), "lora", n) for n in (1, 2)
    )
    copy = shutil.copytree(one, tmp_path / "copy")

    def serve(**adapters):
        paths = {name: str(path) for name, path in adapters.items()}
        options = LoadOptions(model=str(tiny_model()), device="cpu", adapters=paths)
        backend = create_backend("transformers", options)
        return ServerThread(backend, adapters=[f"{name}={path}" for name, path in paths.items()])

    with serve(kept=one, retrained=one) as first, serve(kept=copy, retrained=two) as second:
        for adapter in ("", "kept"):
            held, rest = first_half(first.client, adapter=adapter)
            assert second.client.complete(**REQUEST, adapter=adapter, resume=held).token_ids == rest
        held, _ = first_half(first.client, adapter="retrained")
        with refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE", "resume"):
            second.client.complete(**REQUEST, adapter="retrained", resume=held)
        with refused("FAILED_PRECONDITION", "RESUME_MISMATCH", "resume"):
            second.client.complete(**REQUEST, adapter="kept", resume=held)


@pytest.mark.parametrize("backend", ["transformers", "llama-cpp"])
def test_a_file_with_one_norm_changed_is_another_model(engines, tiny_model, tmp_path, backend):
    engines.require(backend)
    # The file is too large for evenly spaced pages to meet every norm.
    original = tiny_model(intermediate_size=4096)
    tensors = load_file(original / "model.safetensors")

    def serve(name):
        folder = shutil.copytree(original, tmp_path / name)
        save_file(tensors, weights := folder / "model.safetensors", {"format": "pt"})
        if backend == "llama-cpp":
            folder = weights = gguf_files.save_llama(folder)
        sampled.add(fingerprint_files([weights]))
        return ServerThread(create_backend(backend, LoadOptions(model=str(folder), device="cpu")))

    sampled = set()
    with serve("original") as first, serve("copy") as copy:
        held, rest = first_half(first.client)
        assert copy.client.complete(**REQUEST, resume=held).token_ids == rest
        fingerprint = first.client.get_model().fingerprint
    tensors["model.layers.1.post_attention_layernorm.weight"] = (
        tensors["model.layers.1.post_attention_layernorm.weight"] * 2
    )
    with serve("changed") as changed:
        assert changed.client.get_model().fingerprint != fingerprint
        with refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE", "resume"):
            changed.client.complete(**REQUEST, resume=held)
    assert len(sampled) == 1


def test_llama_cpp_with_other_rope_arguments_is_another_model(engines, gguf):
    engines.require("llama-cpp")

    def serve(**arguments):
        options = LoadOptions(model=str(gguf), device="cpu", engine_args=arguments)
        return ServerThread(create_backend("llama-cpp", options))

    scaled = {"rope_scaling_type": "yarn", "rope_freq_scale": 0.25}
    with serve(**scaled) as first:
        held, rest = first_half(first.client)
    with serve(rope_freq_scale=0.25, rope_scaling_type="YaRN", n_ubatch=64) as same:
        assert same.client.complete(**REQUEST, resume=held).token_ids == rest
    for arguments in ({}, scaled | {"rope_freq_scale": 0.5}, scaled | {"yarn_beta_fast": 8}):
        with serve(**arguments) as other, refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE"):
            other.client.complete(**REQUEST, resume=held)


def test_overrides_are_not_asked_of_a_token_that_could_not_hold_them(byte_level):
    setup = ModelSetup(Settings(model="scripted"))
    plain, overridden = (
        setup.for_generation(scripted_info(config_overrides=each), byte_level, Hooks([])).model
        for each in ({}, {"rope_parameters": {"factor": 4.0}})
    )
    assert overridden.fingerprint != plain.fingerprint
    assert overridden.earlier_fingerprints == plain.earlier_fingerprints


def test_only_the_operators_stops_cut_a_constraint_on_any_replica(scripted):
    value = {"kind": "Observation"}
    request = {"prompt": "Say", "json_schema": {"type": "object"}, "max_tokens": 40}

    def serve(*stops):
        model, server = scripted(settings={"stop": stops}, stop_sequences=("Observation",))
        model.script("Say", json.dumps(value), 2)
        return server.client

    plain, stopping = serve(), serve("Observation")
    assert plain.complete("Say").text == '{"kind": "'
    assert plain.complete(**request, stop="Observation").text == '{"kind": "'
    whole, cut = plain.complete(**request), stopping.complete(**request)
    assert (json.loads(whole.text), cut.text) == (value, '{"kind": "')

    def held(answer):
        token = answer.choices[0].start.resume_token
        return {"resume_token": token, "token_ids": answer.token_ids[:2]}

    for answer in (whole, cut):
        assert plain.complete(**request, resume=held(answer)).token_ids == answer.token_ids[2:]
    with refused("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE", "resume"):
        stopping.complete(**request, resume=held(whole))
