"""A stream that is cut and resumed on a real engine."""

import pytest

from tests.support.servers import refused, text_of, tokens_of

STORY = "Once upon a time"


def resumed(client, whole, cut, **options):
    held = {"resume_token": whole.choices[0].start.resume_token, "token_ids": whole.token_ids[:cut]}
    return list(client.generate(STORY, resume=held, **options))


@pytest.mark.parametrize("cut", [0, 1, 7, 11, 12])
def test_a_greedy_answer_joins_to_the_reference(client, reference, cut):
    options = {"temperature": 0, "repetition_penalty": 1.3, "min_tokens": 12, "max_tokens": 12}
    whole = client.complete(STORY, **options)
    rest = resumed(client, whole, cut, **options)
    joined = whole.token_ids[:cut] + tokens_of(rest)
    reference.assert_greedy(STORY, joined, 12, repetition_penalty=1.3, min_new_tokens=12)
    assert reference.text(joined).endswith(text_of(rest))
    assert rest[-1].usage.completion_tokens == 12


def test_a_sampled_answer_joins_to_the_unbroken_one_or_at_least_goes_on(client):
    options = {"temperature": 1.2, "top_p": 0.95, "suppress_eos": True, "max_tokens": 20}
    whole = client.complete(STORY, **options)
    for cut in (3, 15):
        rest = tokens_of(resumed(client, whole, cut, **options))
        assert len(rest) == 20 - cut
        if "exact_resume" in client.get_model().capabilities:
            assert rest == whole.token_ids[cut:]


def test_penalties_on_the_answer_carry_over_or_no_token_is_offered(client, reference, backend):
    # The bias makes the answer repeat itself, so that each penalty decides tokens.
    penalties = {"logit_bias": {300: 30, 301: 29}, "frequency_penalty": 2, "presence_penalty": 1}
    options = penalties | {"temperature": 0, "suppress_eos": True, "max_tokens": 24}
    whole = client.complete(STORY, **options)
    if backend == "vllm":
        assert not whole.choices[0].start.resume_token
        plain = client.complete(STORY, max_tokens=1)
        with refused("UNIMPLEMENTED", "UNSUPPORTED", "resume"):
            resumed(client, plain, 0, **options)
    else:
        joined = whole.token_ids[:12] + tokens_of(resumed(client, whole, 12, **options))
        assert len(joined) == 24
        reference.assert_greedy_with_penalties(reference.ids(STORY), joined, **penalties)
