"""Where an answer ends, and what the stream says about it."""

import pytest

from tests.support.reference import user
from tests.support.servers import refused
from tokenwire import FinishReason

QUESTION = user("What is the capital of France?")
END_OF_TURN = 2


@pytest.fixture(scope="module")
def natural(reference):
    """Give the tokens of an answer that the model ends itself."""
    tokens = reference.greedy(reference.ids(QUESTION), 24)
    assert tokens[-1] == END_OF_TURN
    return tokens


def ask(client, **options):
    return client.complete(messages=QUESTION, temperature=0, **options)


def reason(answer):
    return FinishReason.Name(answer.finish_reason).removeprefix("FINISH_REASON_")


def test_the_shape_of_a_stream(client, reference, natural):
    chunks = list(client.generate(messages=QUESTION, temperature=0, request_id="shape"))
    only_first, only_last = (
        [True] + [False] * (len(chunks) - 1),
        [False] * (len(chunks) - 1) + [True],
    )
    assert [chunk.HasField("start") for chunk in chunks] == only_first
    assert [chunk.HasField("timing") for chunk in chunks] == only_last
    assert [bool(chunk.finish_reason) for chunk in chunks] == only_last
    assert reason(chunks[-1]) == "EOS"

    sent, prompt_tokens = 0, len(reference.ids(QUESTION))
    for chunk in chunks:
        sent += len(chunk.token_ids)
        usage = chunk.usage
        assert (usage.prompt_tokens, usage.completion_tokens) == (prompt_tokens, sent)
        assert usage.total_tokens == prompt_tokens + sent
    assert sent == len(natural)

    start, timing = chunks[0].start, chunks[-1].timing
    assert (start.request_id, start.model) == ("shape", "smol")
    assert start.fingerprint == client.get_model().fingerprint
    queue, first, total = (
        d.ToNanoseconds() for d in (timing.queue, timing.first_token, timing.total)
    )
    assert 0 <= queue < first <= total
    # A quick engine can finish before the event loop has taken its first token.
    assert first < total or len(chunks) == 1


def test_max_tokens(client, natural):
    answer = ask(client, max_tokens=3)
    assert (answer.token_ids, reason(answer)) == (natural[:3], "MAX_TOKENS")
    assert reason(ask(client, max_tokens=len(natural))) == "EOS"


def test_a_stop_token_is_counted_but_not_shown(client, reference, natural):
    answer = ask(client, stop_token_ids=[natural[3]], max_tokens=4)
    assert (answer.token_ids, reason(answer)) == (natural[:4], "STOP_TOKEN")
    assert answer.text == reference.text(natural[:3])


def test_a_stop_sequence_across_tokens(client, reference, natural):
    assert reference.text(natural).startswith("The capital of France")
    answer = ask(client, stop=["never", "al of Fr"], max_tokens=4)
    assert (answer.text, answer.token_ids) == ("The capit", natural[:4])
    assert (reason(answer), answer.choices[0].stop_sequence) == ("STOP_SEQUENCE", "al of Fr")


def test_a_stop_sequence_that_spells_a_special_token(client, reference, natural):
    answer = ask(client, stop="<|im_end|>", keep_special_tokens=True)
    assert (answer.text, reason(answer)) == (reference.text(natural), "STOP_SEQUENCE")


def test_keep_special_tokens(client, reference, natural):
    assert ask(client, keep_special_tokens=True).text == reference.text(natural, special=True)


def test_min_tokens_holds_off_every_ending(client, reference, natural):
    least = len(natural) + 3
    answer = ask(client, min_tokens=least, max_tokens=least, stop="capital")
    reference.assert_greedy(QUESTION, answer.token_ids, least, min_new_tokens=least)


def test_suppress_eos_spares_listed_stop_tokens(client, natural):
    answer = ask(client, suppress_eos=True, max_tokens=len(natural) + 2)
    assert reason(answer) == "MAX_TOKENS"
    assert END_OF_TURN not in answer.token_ids
    answer = ask(client, suppress_eos=True, stop_token_ids=[END_OF_TURN])
    assert (answer.token_ids, reason(answer)) == (natural, "STOP_TOKEN")


def test_echo_is_not_searched_for_stops(client, reference):
    prompt = "Once upon a time"
    answer = client.complete(prompt, echo=True, stop="upon a", temperature=0, max_tokens=5)
    reference.assert_greedy(prompt, answer.token_ids, 5)
    assert answer.text == prompt + reference.text(answer.token_ids)


def test_min_chunk_tokens(client, natural):
    chunks = list(client.generate(messages=QUESTION, temperature=0, min_chunk_tokens=3))
    assert all(len(chunk.token_ids) >= 3 for chunk in chunks[:-1])
    assert [token for chunk in chunks for token in chunk.token_ids] == natural


def test_a_prompt_one_token_too_long_is_refused_with_both_counts(tiny_server):
    with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG", "tokens.ids") as caught:
        tiny_server.client.complete(tokens=[300] * 128)
    assert caught.value.metadata == {"prompt_tokens": "128", "context_length": "128"}
    assert "128 tokens" in caught.value.message


@pytest.mark.parametrize(
    ("prompt_tokens", "max_tokens", "expected"),
    [(127, None, "CONTEXT_FULL"), (120, 9, "CONTEXT_FULL"), (120, 8, "MAX_TOKENS")],
)
def test_a_window_that_fills(tiny_server, prompt_tokens, max_tokens, expected):
    answer = tiny_server.client.complete(
        tokens=[300] * prompt_tokens, max_tokens=max_tokens, suppress_eos=True
    )
    assert (answer.usage.total_tokens, reason(answer)) == (128, expected)
