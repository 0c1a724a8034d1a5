"""Logprobs against a plain float32 forward pass, and several choices in one stream."""

import numpy as np
import pytest
import torch

from tests.support.servers import refused, tokens_of
from tokenwire import Completion, FinishReason

STORY = "Once upon a time"


@pytest.fixture
def assert_raw(reference, engines):
    """Give a check that `entries` hold the raw logprobs of `ids`, from `first` on."""
    tolerance = max(1e-3, engines.tolerance)

    def check(entries, ids, first, alternatives):
        rows = torch.tensor(reference.logits(ids)).log_softmax(-1).numpy()[first - 1 : -1]
        assert [entry.token_id for entry in entries] == ids[first:]
        for entry, row in zip(entries, rows, strict=True):
            for given in (entry, *entry.alternatives):
                assert given.logprob == pytest.approx(row[given.token_id], abs=tolerance)
            best = np.sort(row)[::-1][:alternatives]
            assert [a.logprob for a in entry.alternatives] == pytest.approx(best, abs=tolerance)

    return check


@pytest.mark.parametrize("alternatives", [0, 20])
def test_logprobs_are_raw_whatever_the_sampling(client, reference, assert_raw, alternatives):
    options = {"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.5, "logit_bias": {300: 8}}
    chunks = list(
        client.generate(STORY, logprobs=alternatives, max_tokens=8, suppress_eos=True, **options)
    )
    assert all(len(chunk.logprobs) == len(chunk.token_ids) for chunk in chunks)
    answer, prompt = Completion.join(chunks), reference.ids(STORY)
    entries = answer.choices[0].logprobs
    assert_raw(entries, prompt + answer.token_ids, len(prompt), alternatives)
    spelled = b"".join(entry.token_bytes for entry in entries).decode(errors="replace")
    assert spelled == reference.text(answer.token_ids, special=True)


def test_logprobs_are_raw_under_a_constraint_or_refused(client, reference, assert_raw, backend):
    options = {"regex": "zebra[0-9]", "logprobs": 2}
    if backend == "vllm":
        with refused("UNIMPLEMENTED", "UNSUPPORTED", "output.logprobs"):
            client.complete(STORY, **options)
    else:
        answer, prompt = client.complete(STORY, **options), reference.ids(STORY)
        assert_raw(answer.choices[0].logprobs, prompt + answer.token_ids, len(prompt), 2)


def test_prompt_logprobs_cover_a_prompt_of_several_steps(client, reference, assert_raw, backend):
    prompt = reference.ids("The 🦩 stood in the lake, and 17 others came. " * 9)[:150]
    if backend == "exllamav2":
        with refused("UNIMPLEMENTED", "UNSUPPORTED", "output.prompt_logprobs"):
            client.complete(tokens=prompt, prompt_logprobs=0)
        return
    client.complete(tokens=prompt, max_tokens=1)  # A cached prompt must still be scored whole.
    first, second = client.complete(tokens=prompt, prompt_logprobs=3, max_tokens=2, n=2).choices
    opening, *entries = first.prompt_logprobs
    assert (opening.token_id, opening.HasField("logprob")) == (prompt[0], False)
    assert_raw(entries, prompt, 1, 3)
    assert len(second.prompt_logprobs) == len(first.logprobs) == 0


def test_each_choice_has_its_own_index_draws_and_ending(client, reference):
    options = {"temperature": 1.5, "seed": 3, "max_tokens": 10, "suppress_eos": True}
    chunks = list(client.generate(STORY, n=4, echo=True, **options))
    choices = Completion.join(chunks).choices
    assert [choice.index for choice in choices] == [0, 1, 2, 3]
    assert len({tuple(choice.token_ids) for choice in choices}) == 4
    for choice in choices:
        assert choice.text == STORY + reference.text(choice.token_ids)
        own = [chunk.finish_reason for chunk in chunks if chunk.index == choice.index]
        assert own == [0] * (len(own) - 1) + [FinishReason.FINISH_REASON_MAX_TOKENS]
    last = chunks[-1]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (
        len(reference.ids(STORY)),
        40,
    )
    assert [chunk.HasField("timing") for chunk in chunks].count(True) == last.HasField("timing")
    assert not chunks[0].start.resume_token


def test_the_first_choice_is_the_answer_that_n_of_1_gives(client, exact):
    options = {"temperature": 1.5, "seed": 3, "max_tokens": 8}
    alone = tokens_of(client.generate(STORY, **options))
    assert client.complete(STORY, n=3, **options).token_ids == alone
