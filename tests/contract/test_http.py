"""The HTTP APIs on real engines, against plain transformers and against gRPC."""

import pytest
import torch

from tests.support.http_client import (
    COMPLETIONS,
    GENERATING,
    Call,
    answer_text,
    body_for,
    streamed_text,
)
from tests.support.reference import Reference, user

QUESTION = "Name a colour."


@pytest.mark.parametrize("path", GENERATING)
def test_each_api_gives_the_greedy_text_of_grpc(server, reference, path):
    prompt = QUESTION if path == COMPLETIONS else user(QUESTION)
    given = {"prompt" if path == COMPLETIONS else "messages": prompt}
    expected = server.client.complete(**given, temperature=0, max_tokens=6)
    reference.assert_greedy(prompt, expected.token_ids, 6)
    body = body_for(path, QUESTION, 6, temperature=0)
    whole = answer_text(path, Call(server, path, body).json)
    streamed = streamed_text(path, Call(server, path, body | {"stream": True}).events)
    if reference.tolerance:  # In 16 bits, a cached prompt may break a tie the other way.
        assert whole
        assert streamed
    else:
        assert whole == streamed == expected.text


def test_echo_scores_lists_of_token_ids_as_a_forward_pass_does(server, reference):
    if "prompt_logprobs" not in server.client.get_model().capabilities:
        pytest.skip("this backend gives no prompt logprobs")
    prompts = [reference.ids(text) for text in ("The sky is blue", "Two and two make four")]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 0}
    answer = Call(server, COMPLETIONS, body).json
    assert answer["usage"]["total_tokens"] == sum(map(len, prompts))
    for ids, choice in zip(prompts, answer["choices"], strict=True):
        rows = torch.from_numpy(reference.logits(ids)).log_softmax(-1)
        expected = [float(row[token]) for row, token in zip(rows, ids[1:], strict=False)]
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert first is None
        assert scores == pytest.approx(expected, abs=0.01 + reference.tolerance)
        assert choice["text"] == reference.text(ids, special=True)


def test_the_model_field_chooses_an_adapter(tiny_server, tiny_model, loras):
    if not loras:
        pytest.skip("this backend takes no LoRA, or its converter needs the network")
    assert [each["id"] for each in Call(tiny_server, "/v1/models").json["data"]][1:] == [*loras]
    body = {"prompt": "Good morning all", "temperature": 0, "ignore_eos": True, "model": "legal"}
    answer = Call(tiny_server, COMPLETIONS, body).json
    expected = tiny_server.client.complete(
        body["prompt"], adapter="legal", temperature=0, max_tokens=16, suppress_eos=True
    )
    reference = Reference(tiny_model(), adapter=loras["legal"])
    reference.assert_greedy(body["prompt"], expected.token_ids, 16, suppress_tokens=[2])
    assert answer["model"] == "legal"
    assert reference.tolerance or answer_text(COMPLETIONS, answer) == expected.text
