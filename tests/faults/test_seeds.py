"""Which requests are promised a seed, and which of them give one to vLLM."""

import pytest

from tokenwire_backends.vllm.sampling import sampling_arguments

NO_AUTO_SEED = {"no_auto_seed": True}


@pytest.fixture
def ask(scripted):
    """Give a function that returns the seed that the caller is told and the one that vLLM gets."""

    def complete(settings, temperature=1, **options):
        model, server = scripted(settings=settings)
        jobs, generate = [], model.backend.generate
        model.backend.generate = lambda job: jobs.append(job) or generate(job)
        answer = server.client.complete("Hi", max_tokens=1, temperature=temperature, **options)
        [job] = jobs
        return answer.choices[0].start.seed, sampling_arguments(job, vocab_size=1000)["seed"]

    return complete


def test_by_default_the_reported_seed_gives_vllm_the_same_seed_again(ask):
    reported, given = ask({})
    assert given is not None
    assert ask({}, seed=reported) == (reported, given)


def test_a_greedy_request_needs_no_seed(ask):
    assert ask({}, seed=7, temperature=0) == (7, None)


def test_a_seed_that_vllm_does_not_get_is_not_reported(ask):
    assert ask(NO_AUTO_SEED) == (0, None)


@pytest.mark.parametrize("seed", [0, 7])
def test_a_seed_of_the_caller_or_the_operator_holds_without_automatic_ones(ask, seed):
    expected = ask({}, seed=seed)
    assert ask(NO_AUTO_SEED, seed=seed) == expected
    assert ask(NO_AUTO_SEED | {"default": (f"seed={seed}",)}) == expected
