"""Each family's images, on a tiny model, against its engine's own library."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny_vision
from tests.support.paths import torch_alone
from tests.support.pictures import asking, png
from tests.support.reference import user
from tests.support.vision_reference import assert_own_answer
from tests.vision.conftest import GREEDY, serving
from tokenwire import TokenwireError

WIDE, TALL = png(1, (224, 112)), png(2, (64, 160))
# Beside a stream, prefill comes in chunks of 128 tokens, so this moves a chunk's end into an image.
FILLER = "one two three four five " * 21
CHATS = [
    asking(WIDE, "What is this?"),
    asking("First ", TALL, " and then ", WIDE, WIDE, " Which is it?"),
    asking(FILLER, TALL, "And this?"),
    asking(FILLER * 4, png(3, (448, 336)), "Or this?"),
    user("No image at all."),
]


def assert_no_size_does_harm(client):
    for size in ((1, 1), (5000, 1), (2, 3000)):
        refusal = ""
        try:
            client.complete(messages=asking(png(0, size)), max_tokens=1)
        except TokenwireError as error:
            refusal = error.message
        assert not refusal or f"{size[0]} by {size[1]} pixels" in refusal or "context" in refusal


def assert_own_answers(client, reference):
    """Ask all at once beside a stream, and then go on with each chat from the cache."""
    assert_no_size_does_harm(client)
    stream = client.generate("Count", max_tokens=900, suppress_eos=True)
    next(chunk for chunk in stream if chunk.usage.completion_tokens > 2)
    with ThreadPoolExecutor(len(CHATS)) as pool:
        answers = list(pool.map(lambda chat: client.complete(messages=chat, **GREEDY), CHATS))
    stream.close()
    for chat, answer in zip(CHATS, answers, strict=True):
        assert_own_answer(reference, chat, answer)
    for chat, first in zip(CHATS[:2], answers, strict=False):
        longer = [*chat, {"role": "assistant", "content": "A map."}, *asking(TALL, "Now?")]
        assert_own_answer(reference, longer, later := client.complete(messages=longer, **GREEDY))
        assert later.usage.cached_tokens >= first.usage.prompt_tokens - 8


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_a_family_on_transformers(engines, tiny, family):
    engines.require("transformers")
    if family in tiny_vision.NEED_TORCHVISION:
        pytest.importorskip("torchvision", reason="this family's processor needs torchvision")
    arguments, reference = tiny(family)
    with serving("transformers", *arguments) as server:
        assert server.client.get_model().execution_path == "compiled"
        for chat in CHATS:
            assert list(server.client.tokenize(messages=chat).token_ids) == reference.ids(chat)
        assert_own_answers(server.client, reference)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4"])
def test_a_family_on_torch_alone(engines, tiny, family):
    engines.require("transformers")
    arguments, reference = tiny(family)
    with torch_alone(), serving("transformers", *arguments) as server:
        assert server.client.get_model().execution_path == "uncompiled"
        assert_own_answers(server.client, reference)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_family_on_llama_cpp(engines, tiny, family):
    engines.require("llama-cpp")
    arguments, reference = tiny(family, "llama-cpp")
    with serving("llama-cpp", *arguments) as server:
        assert_own_answers(server.client, reference)
