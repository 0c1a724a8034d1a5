"""Which models take images, and what the operator's options change."""

import shutil
import sys

import pytest
from safetensors.torch import load_file, save_file

from tests.support import tiny_models
from tests.support.pictures import asking, circle, png, saved
from tests.support.reference import Reference, user
from tests.support.servers import ServerProcess, refused, run_command
from tests.support.snippets import snippets
from tests.support.vision_reference import VisionReference, assert_own_answer
from tests.vision.conftest import GREEDY, serving
from tools import artifacts

CHAT = asking(png(0), "What is this?")


def test_smolvlm_equals_plain_transformers(engines, tmp_path):
    engines.require("transformers")
    folder = artifacts.hub_model(artifacts.VISION_MODEL)
    (photo := tmp_path / "photo.jpg").write_bytes(saved(circle("red"), "JPEG"))
    chat = asking(photo.read_bytes(), "Describe the shape and its colour.")
    [program] = snippets("docs/images.md", "python")
    with engines.serve("transformers", folder) as server:
        answer = server.client.complete(messages=chat, **GREEDY | {"max_tokens": 24})
        program = program.replace("localhost:50051", server.target).replace("photo.jpg", str(photo))
        assert run_command("-c", program, command=[sys.executable]).stdout.strip()
    assert_own_answer(VisionReference(folder), chat, answer)
    assert "circle" in answer.text.lower()


def test_smolvlm_on_llama_cpp_names_a_colour(engines):
    engines.require("llama-cpp")
    model, mmproj = (
        artifacts.gguf_model("q8_0", artifacts.VISION_MODEL),
        artifacts.gguf_mmproj("q8_0"),
    )
    with engines.serve("llama-cpp", model, "--mmproj", mmproj) as server:
        chat = asking(saved(circle("green")), "What color is the circle?")
        assert "green" in server.client.complete(messages=chat, **GREEDY).text.lower()


def without_tower(folder):
    weights = load_file(path := folder / "model.safetensors")
    save_file({name: each for name, each in weights.items() if "vision" not in name}, path)


def with_wrong_processor(folder):
    path = folder / "processor_config.json"
    path.write_text(path.read_text().replace("16", "9"))


@pytest.mark.parametrize(
    ("change", "options", "fallbacks"),
    [
        (None, {"no_images": True}, ()),
        (without_tower, {}, ()),
        (with_wrong_processor, {}, ("images",)),
    ],
    ids=["flag", "no weights", "failed check"],
)
def test_a_model_that_takes_no_images_still_serves_text(tiny, tmp_path, change, options, fallbacks):
    [folder], reference = tiny("idefics3")
    if change:
        change(folder := shutil.copytree(folder, tmp_path / "model"))
    with serving("transformers", folder, **options) as server:
        assert server.backend.facts.fallbacks == fallbacks
        assert "images" not in server.client.get_model().capabilities
        with refused("UNIMPLEMENTED", "UNSUPPORTED", "chat.messages[0].parts[0].image"):
            server.client.complete(messages=CHAT)
        answer = server.client.complete(messages=user("Hello"), **GREEDY)
    assert_own_answer(reference, user("Hello"), answer)


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_fewer_bits_stay_near_the_reference(tiny, options):
    [folder], reference = tiny("qwen3_vl")
    with serving("transformers", folder, **options) as server:
        answer = server.client.complete(messages=CHAT, **GREEDY)
    rows = reference.logprobs(CHAT, answer.token_ids)
    assert (rows.max(1) - rows[range(len(rows)), answer.token_ids]).max() < 0.5


def test_a_lora_for_the_text_model_alone_applies_to_an_images_tokens(tiny, tmp_path):
    [folder], plain = tiny("qwen3_5")
    lora = tiny_models.save_adapter(tmp_path, folder, "lora", seed=0)
    merged = Reference(folder, lora).model.merge_and_unload().model.state_dict()
    (adapted := VisionReference(folder)).model.get_decoder().load_state_dict(merged)
    with serving("transformers", folder, adapters={"a": str(lora)}) as server:
        for name, reference in (("a", adapted), ("", plain)):
            answer = server.client.complete(messages=CHAT, adapter=name, **GREEDY)
            assert_own_answer(reference, CHAT, answer)


def test_a_size_that_the_model_refuses(tiny):
    with serving("transformers", *tiny("qwen3_vl")[0]) as server:
        field = "chat.messages[0].parts[0].image"
        with refused("INVALID_ARGUMENT", "INVALID_FIELD", field) as caught:
            server.client.complete(messages=asking(png(0, (3000, 2))))
    assert "no image of 3000 by 2 pixels" in caught.value.message


def test_hooks_see_the_texts_and_may_move_an_image_but_not_change_it(engines, tiny):
    [folder], reference = tiny("idefics3")
    with engines.serve(
        "transformers", folder, "--extension", "tests.vision.editor:Editor"
    ) as server:
        answer = server.client.complete(messages=asking("a ", png(0), "b"), **GREEDY)
        with refused("INTERNAL", "EXTENSION_FAILED"):
            server.client.complete(messages=asking("Cut", png(0)))
    assert_own_answer(
        reference, [{"role": "user", "content": ""}, *asking("A ", png(0), "B")], answer
    )


def test_a_wrong_mmproj_is_one_line(engines, tiny, tmp_path):
    engines.require("llama-cpp")
    (model, _, mmproj), _ = tiny("idefics3", "llama-cpp")
    for arguments, says in [
        ((model, "--mmproj", tmp_path / "none.gguf"), "--mmproj: "),
        ((model, "--mmproj", model), "give the mmproj file that was converted with this model"),
        ((artifacts.gguf_model("f32"), "--mmproj", mmproj), "mismatch"),
    ]:
        result = run_command("serve", *arguments, "--listen", "127.0.0.1:0")
        assert result.returncode
        assert says in result.stderr.splitlines()[-1]


def test_llama_cpp_that_was_built_without_mtmd_still_serves_text(engines, tiny, tmp_path):
    engines.require("llama-cpp")
    arguments, _ = tiny("idefics3", "llama-cpp")
    lacking = {"MTMD_CPP_LIB": str(tmp_path)}
    with ServerProcess(arguments[0], env=lacking) as server:
        assert server.client.complete("Hi", min_tokens=2, max_tokens=2).usage.completion_tokens == 2
    result = run_command("serve", *arguments, "--listen", "127.0.0.1:0", env=lacking)
    assert "--mmproj needs llama.cpp's mtmd library" in result.stderr.splitlines()[-1]
