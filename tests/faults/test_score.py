"""How `Score` is admitted, shares its prompt and fails."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import refused, run_command
from tokenwire import TokenwireError

PROMPT = "Some words to be judged. " * 20


def test_many_candidates_compute_their_prompt_once(scripted):
    model, server = scripted(settings={"max_queue": 0})
    response = server.client.score(PROMPT, candidates=[f" label {n}" for n in range(100)])
    usage = response.usage
    # Each candidate computes the prompt's last token again, for its logits.
    assert model.runner.computed_tokens == usage.prompt_tokens - 1 + 100 + usage.completion_tokens
    assert math.fsum(score.share for score in response.scores) == pytest.approx(1)


def test_many_candidates_take_turns_with_other_calls(scripted):
    model, server = scripted()
    model.runner.pause()
    with ThreadPoolExecutor(2) as pool:
        scores = pool.submit(server.client.score, "Go", candidates=["a"] * 1024)
        server.wait_for_load(running=4, waiting=1)
        other = pool.submit(server.client.complete, tokens=[200], max_tokens=1)
        server.wait_for_load(running=4, waiting=2)
        model.runner.resume()
    assert (other.result().text, len(scores.result().scores)) == ("a", 1024)
    starts = [each.token_ids[0] for batch in model.runner.batches for each in batch]
    assert starts.index(200) < 2 * 4


def test_candidates_that_share_one_turn_get_their_own_scores(scripted):
    """A queue gives the call several candidates for each turn, and each needs several steps."""
    model, server = scripted(slots=1, batch_tokens=8)
    model.script("Go", " a" * 20)
    candidates = [" a" * 20, " a" * 10 + " b" * 10, " b" + " a" * 19]
    alone = server.client.score("Go", candidates=candidates).scores
    model.runner.pause()
    with ThreadPoolExecutor(5) as pool:
        calls = []
        for waiting in range(5):
            calls.append(pool.submit(server.client.score, "Go", candidates=candidates))
            server.wait_for_load(running=1, waiting=waiting + 1)
        model.runner.resume()
    assert all(call.result().scores == alone for call in calls)
    assert [round(each.logprob / 50) for each in alone] == [0, -10, -1]


@pytest.mark.parametrize(
    ("options", "reason", "field"),
    [
        ({"candidates": []}, "INVALID_FIELD", "candidates"),
        ({"candidates": ["a", ""]}, "INVALID_FIELD", "candidates[1]"),
        ({"candidates": ["a"] * 1025}, "LIMIT_EXCEEDED", "candidates"),
        ({"candidates": ["a", " b" * 30]}, "PROMPT_TOO_LONG", "candidates[1]"),
    ],
)
def test_bad_candidates_are_named(scripted, options, reason, field):
    _, server = scripted(context_length=32)
    with refused("INVALID_ARGUMENT", reason, field):
        server.client.score("One two three", **options)


def test_truncation_leaves_room_for_the_longest_candidate(scripted):
    _, server = scripted(context_length=32)
    response = server.client.score(
        tokens=[7] * 50, candidates=["a", " b" * 5], truncation="keep_end"
    )
    assert (response.usage.prompt_tokens, response.truncated_tokens) == (26, 24)


def test_a_deadline_frees_every_slot(scripted):
    model, server = scripted()
    model.runner.pause()
    with pytest.raises(TokenwireError, match="DEADLINE_EXCEEDED"):
        server.client.score(PROMPT, candidates=list("abcdefgh"), timeout=0.3)
    server.wait_for_load(0)
    assert not model.backend.open_jobs


def test_a_failed_candidate_fails_the_call(scripted):
    model, server = scripted()
    model.script("Go", " on", RuntimeError("no"))
    with refused("INTERNAL", "JOB_FAILED"):
        server.client.score("Go", candidates=[" away", " on"])
    server.wait_for_load(0)


def test_a_model_that_generates_neither_embeds_nor_reranks(scripted):
    _, server = scripted()
    for call in (lambda: server.client.embed("a"), lambda: server.client.rerank("a", ["b"])):
        with refused("UNIMPLEMENTED", "UNSUPPORTED") as caught:
            call()
        assert "is a model that generates text" in caught.value.message


def test_the_command(scripted):
    model, server = scripted()
    model.script("Sure?", " yes")
    flags = ("--target", server.target, "--candidate", " no\tway", "--candidate", " yes")
    lines = [line.split("\t") for line in run_command("score", "Sure?", *flags).stdout.splitlines()]
    shown = [(float(share), json.loads(text)) for share, _, text in lines]
    assert shown == [(0, " no\tway"), (1, " yes")]
