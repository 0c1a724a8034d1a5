"""`Score` against a plain float32 forward pass."""

import numpy as np
import pytest
import torch

from tests.support.reference import Reference, user
from tests.support.servers import refused

REVIEW = "Review: the soup was cold and the waiter was rude.\nThe sentiment is"
LABELS = [" negative", " positive", " hard to tell from this", " negative!", "<|im_end|>"]


@pytest.fixture
def assert_scores(client, engines):
    if "score" not in client.get_model().capabilities:
        with refused("UNIMPLEMENTED", "UNSUPPORTED", "candidates"):
            client.score(REVIEW, candidates=LABELS)
        pytest.skip("this backend gives no logprobs of a prompt")

    def check(response, reference, prompt, candidates):
        expected = []
        for ids in candidates:
            rows = torch.tensor(reference.logits([*prompt, *ids])).log_softmax(-1)
            expected.append(sum(rows[len(prompt) + i - 1, t].item() for i, t in enumerate(ids)))
        tolerance, scores = max(1e-3, 4 * engines.tolerance), response.scores
        assert [score.logprob for score in scores] == pytest.approx(expected, abs=tolerance)
        shares = np.exp(expected) / np.exp(expected).sum()
        assert [score.share for score in scores] == pytest.approx(shares, abs=tolerance)
        assert [score.tokens for score in scores] == list(map(len, candidates))
        counts = (response.usage.prompt_tokens, response.usage.completion_tokens)
        assert counts == (len(prompt), sum(map(len, candidates)))

    return check


def plain_ids(reference, texts):
    return reference.tokenizer(texts, add_special_tokens=False, split_special_tokens=True).input_ids


@pytest.mark.parametrize("as_chat", [False, True], ids=["prompt", "chat"])
def test_scores_equal_a_forward_pass(client, reference, assert_scores, as_chat):
    given = {"messages": user(REVIEW)} if as_chat else {"prompt": REVIEW}
    response = client.score(**given, candidates=LABELS)
    assert_scores(response, reference, reference.ids(*given.values()), plain_ids(reference, LABELS))


def test_candidates_that_are_already_cached_are_scored_again(client, reference, assert_scores):
    """A KV block of any engine ends inside the long candidate."""
    prompt, candidates = list(range(100, 226)), [" and so on" * 4, " no"]
    for _ in range(2):
        response = client.score(tokens=prompt, candidates=candidates)
        assert_scores(response, reference, prompt, plain_ids(reference, candidates))


def test_the_prompt_is_shared(client, reference, assert_scores, engines):
    prompt = list(range(300, 560))
    client.score(tokens=prompt, candidates=[" yes"])
    response = client.score(tokens=prompt, candidates=[" no"])
    assert_scores(response, reference, prompt, plain_ids(reference, [" no"]))
    assert response.usage.cached_tokens in ([0] if engines.flags else range(256, 260))


def test_a_candidate_gets_no_space_of_the_tokenizers_own(tiny_server, tiny_model, assert_scores):
    reference, endings = Reference(tiny_model()), [" morning", "x"]
    prompt = reference.ids("Good")
    candidates = [reference.ids("Good" + ending)[len(prompt) :] for ending in endings]
    assert_scores(
        tiny_server.client.score("Good", candidates=endings), reference, prompt, candidates
    )
