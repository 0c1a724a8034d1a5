"""LoRA adapters, against PEFT."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.reference import Reference
from tests.support.servers import refused

PROMPT = "Good morning all"


def test_concurrent_requests_each_get_their_own_adapter(tiny_server, tiny_model, loras):
    if not loras:
        pytest.skip("this backend takes no LoRA, or its converter needs the network")
    client = tiny_server.client
    assert client.get_model().adapters == sorted(loras)
    names = ["legal", "", "medical"] * 2
    options = {"temperature": 0, "max_tokens": 20, "suppress_eos": True}
    with ThreadPoolExecutor(len(names)) as pool:
        answers = list(
            pool.map(lambda name: client.complete(PROMPT, adapter=name, **options), names)
        )
    for name, answer in zip(names, answers, strict=True):
        reference = Reference(tiny_model(), adapter=loras.get(name))
        reference.assert_greedy(PROMPT, answer.token_ids, 20, suppress_tokens=[2])
    assert len({answer.text for answer in answers}) >= 3


def test_an_unknown_adapter(client):
    with refused("NOT_FOUND", "UNKNOWN_ADAPTER", "adapter"):
        client.complete(PROMPT, adapter="../legal")
