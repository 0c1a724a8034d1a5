"""LiteLLM works with each provider that it might be told this server is."""

import pytest

from tests.ecosystem.guarded import run_program
from tests.support.reference import user

QUESTION, MAX_TOKENS = "Tell me about the moon.", 16


@pytest.fixture(scope="module", params=["openai", "hosted_vllm", "anthropic"])
def results(request, server, overlong, tmp_path_factory):
    return run_program(
        *(tmp_path_factory.mktemp("litellm"), server.url, "litellm_calls.py"),
        provider=request.param,
        question=QUESTION,
        max_tokens=MAX_TOKENS,
        overlong=overlong,
    )


def test_the_answer_and_its_usage_are_those_of_plain_transformers(results, reference):
    prompt = reference.ids(user(QUESTION))
    answer = reference.greedy(prompt, MAX_TOKENS)
    assert results["text"] == results["streamed"] == reference.text(answer)
    assert results["tokens"] == [len(prompt), len(answer)]


@pytest.mark.parametrize("call", ["tool", "tool stream"])
def test_a_forced_tool_is_called(call, results):
    ((name, arguments),) = results[call]["calls"]
    # For vLLM, LiteLLM removes `additionalProperties`, so there may be further keys.
    assert (name, arguments["city"], results[call]["finish"]) == ("weather", "Oslo", "tool_calls")


@pytest.mark.parametrize("call", ["overflow", "overflow stream"])
def test_an_overlong_prompt_is_recognized(call, results):
    """LiteLLM goes by the words of the message, and its fallback to a larger model needs this."""
    name, message = results[call]
    assert name == "ContextWindowExceededError", message
