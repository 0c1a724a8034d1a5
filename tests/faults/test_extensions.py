"""The operator's hooks."""

import pytest

from tests.support.reference import user
from tests.support.servers import refused

EXTENSIONS = ("tests.support.loops:Shout", "tests.support.loops:brackets")


@pytest.fixture
def extended(scripted):
    return scripted(chat_template="{{ messages[0].content }}", settings={"extension": EXTENSIONS})


def test_hooks_run_in_order_and_keep_state_for_one_request(extended, reference_tokenizer):
    model, server = extended
    prompt = reference_tokenizer.text([7], special=True) + "A color:"
    model.script(prompt, "red green", 2)
    assert server.client.tokenize("A colour:").token_ids == reference_tokenizer.ids(prompt)
    for _ in range(2):
        assert server.client.complete("A colour:").text == "RED GREEN [9]"
    assert server.client.complete("A colour:", stop="green").text == "RED  [4]"
    assert server.client.tokenize(messages=user("Hi")).text == "Hi!"


def test_a_hook_that_fails_fails_its_own_request(extended, reference_tokenizer):
    model, server = extended
    model.script(reference_tokenizer.text([7], special=True) + "Go", "one boom")
    neighbour = server.client.generate("Hi", max_tokens=200)
    text = next(neighbour).text
    for prompt in ("bad input", "Go"):
        with refused("INTERNAL", "EXTENSION_FAILED") as caught:
            server.client.complete(prompt)
        assert "secret" not in caught.value.message
    with refused("INVALID_ARGUMENT", "INVALID_FIELD"):
        server.client.complete("one two three four five")
    assert text + "".join(chunk.text for chunk in neighbour) == "A" * 200 + " [200]"
