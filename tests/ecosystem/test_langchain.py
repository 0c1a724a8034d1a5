"""LangChain's ChatOpenAI works on both of the APIs that it can speak."""

import pytest

from tests.ecosystem.guarded import run_program
from tests.support.reference import user

QUESTION, MAX_TOKENS = "Tell me about the sea.", 16


@pytest.fixture(scope="module", params=["chat", "responses"])
def results(request, server, overlong, tmp_path_factory):
    return run_program(
        *(tmp_path_factory.mktemp("langchain"), server.url, "langchain_calls.py"),
        responses=request.param == "responses",
        question=QUESTION,
        max_tokens=MAX_TOKENS,
        overlong=overlong,
    )


@pytest.mark.parametrize("call", ["invoke", "stream"])
def test_the_answer_and_its_usage_are_those_of_plain_transformers(call, results, reference):
    prompt = reference.ids(user(QUESTION))
    answer = reference.greedy(prompt, MAX_TOKENS)
    assert results[call]["text"] == reference.text(answer)
    assert results[call]["tokens"] == [len(prompt), len(answer)]


def test_structured_output_parses_into_the_class(results):
    assert results["structured"] == {"name": "Omar", "is_adult": True}


@pytest.mark.parametrize("call", ["tool invoke", "tool stream"])
def test_a_forced_tool_is_called(call, results):
    (tool_call,) = results[call]["tool_calls"]
    # LangChain's schema allows further keys.
    assert (tool_call["name"], tool_call["args"]["city"]) == ("Weather", "Oslo")
    assert tool_call["id"]
    assert results[call]["invalid_tool_calls"] == []


@pytest.mark.parametrize("call", ["overflow invoke", "overflow stream"])
def test_an_overlong_prompt_is_recognized(call, results):
    recognized, error = results[call]
    assert recognized, error
