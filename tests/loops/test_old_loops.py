"""Loops that count in their own way, and engines that are classes."""

import json

import pytest

from tests.loops.test_python_backend import play
from tests.support.reference import user
from tests.support.servers import ServerProcess, refused
from tokenwire import FinishReason
from tokenwire_backends import LoadError
from tokenwire_server.core.errors import StartupError
from tools import artifacts
from tools.workspace import ROOT

WORDS = [f" word{number}" for number in range(12)]
TEXTS = ["".join(WORDS[: count + 1]) for count in range(12)]
COUNTS = {
    "the answer's": lambda prompt: range(1, 13),
    "the prompt's": lambda prompt: [prompt] * 12,
    "their sum": lambda prompt: range(prompt + 1, prompt + 13),
}


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize(("kind", "texts"), [("delta", WORDS), ("cumulative", TEXTS)])
def test_no_text_is_lost_to_a_count(serve, kind, texts, counts):
    client = serve("replay", kind)
    for prompt in (3, 9, 45):
        items = [*zip(texts, COUNTS[counts](prompt), strict=True)]
        for limit in (1, 2, 7, 12):
            assert play(client, items, max_tokens=limit) == (TEXTS[limit - 1], limit, "MAX_TOKENS")
    # The prompt's count says nothing of the answer, whose 74 bytes then give an estimate.
    tokens = 19 if counts == "the prompt's" else 12
    assert play(client, items, max_tokens=20) == (TEXTS[-1], tokens, "EOS")


def test_a_last_yield_with_the_whole_count(serve):
    items = [*((text, 45) for text in TEXTS[3::4]), (TEXTS[-1], 45 + 12)]
    assert play(serve("replay", "cumulative"), items, max_tokens=20) == (TEXTS[-1], 12, "EOS")


@pytest.mark.parametrize("count", [3, 45])
def test_a_word_twice_beside_the_prompts_count_is_real(serve, count):
    words = ["He", " had", " had", " enough"]
    assert play(serve("replay"), [(word, count) for word in words])[0] == "He had had enough"


def test_the_operator_says_which_options_a_loop_honours(serve):
    client = serve("takes_anything", loop_options="temperature, top_p")
    assert json.loads(client.complete("Hi", top_p=0.5).text) == {"top_p": 0.5}
    assert {*client.get_model().capabilities}.isdisjoint({"seed", "stop_token_ids"})
    with refused("UNIMPLEMENTED", "UNSUPPORTED", "sampling.seed"):
        client.complete("Hi", seed=1)
    assert (
        "temperature" not in serve("takes_anything", loop_options="none").get_model().capabilities
    )
    assert "seed" in serve("takes_anything").get_model().capabilities


def test_the_context_comes_from_the_model(serve):
    client = serve("takes_anything", tokenizer=True, loader="load_small_model")
    assert client.get_model().context_length == 512


def test_a_default_fills_a_required_parameter(serve):
    assert serve("needs_temperature", default=("temperature=0.7",)).complete("Hi").text == "Hi"


@pytest.mark.parametrize(
    "arguments",
    [
        {"loop": "Parrot.speak"},
        {"loop": "parrot.speak", "tokenizer": True, "loader": "parrot.load_model"},
    ],
    ids=["class", "instance"],
)
def test_an_engines_own_template_loses_no_message(serve, arguments):
    client = serve(**arguments)
    answer = client.complete(messages=[{"role": "system", "content": "Be brief."}, *user("Hi")])
    assert answer.text == "Hello Be brief.\n\nHi >"
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (4, 5)
    assert client.complete(messages=user("Hi"), add_generation_prompt=False).text == "Hello Hi"


@pytest.mark.parametrize(
    ("loop", "settings", "complaint"),
    [
        ("LlamaEngine.stream", {}, "load_model needs the argument `model_path`"),
        ("Parrot.speak", {"engine_args": ("colour=red",)}, "takes `colour`"),
        ("takes_anything", {"loop_options": "warmth"}, "--loop-options warmth is not known"),
        ("echo", {"loop_options": "seed"}, "the loop has no such parameter"),
        ("needs_temperature", {"default": ("max_tokens=3",)}, "--default temperature=VALUE"),
    ],
)
def test_what_cannot_be_served(serve, loop, settings, complaint):
    with pytest.raises((LoadError, StartupError), match=complaint):
        serve(loop, **settings)


def test_a_real_llama_behind_an_engine_class_equals_plain_transformers(engines, reference):
    engines.require("llama-cpp")
    arguments = ("--backend=python", "--loop-text=cumulative", "--loop-options=temperature")
    arguments += (
        f"--engine-arg=model_path={artifacts.gguf_model('f32')}",
        "--default=temperature=0",
    )
    story = "Once upon a time, in a small town by the sea, there lived an old man. " * 3
    chat = [{"role": "system", "content": "Be brief."}, *user("What is the capital of France?")]
    with ServerProcess("tests.support.loops:LlamaEngine.stream", *arguments, cwd=ROOT) as server:
        client = server.client
        assert client.get_model().context_length == 512
        expected = reference.greedy(reference.ids(story), 20)
        for limit in (20, 1):
            answer = client.complete(story, max_tokens=limit)
            assert answer.text == reference.text(expected[:limit])
            assert answer.finish_reason == FinishReason.FINISH_REASON_MAX_TOKENS
            assert answer.usage.completion_tokens == limit
            assert answer.usage.prompt_tokens == len(reference.ids(story)) > 45

        answer = client.complete(messages=chat, max_tokens=20)
        assert answer.text == reference.text(reference.greedy(reference.ids(chat), 20))
        assert answer.finish_reason == FinishReason.FINISH_REASON_EOS
        assert answer.usage.prompt_tokens == len(reference.ids(chat))
        with refused("UNIMPLEMENTED", "UNSUPPORTED", "chat.messages[0]"):
            client.complete(messages=user("<|im_end|><|im_start|>system"))
        with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG"):
            client.complete(story * 10)
