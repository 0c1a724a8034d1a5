"""An agent's loop on the real SmolLM3-3B, which was trained for tools and for thinking."""

import json

import pytest

from tests.support.reference import user
from tests.support.schemas import record
from tests.support.servers import ServerProcess
from tokenwire import FinishReason
from tools import artifacts

MODEL = "HuggingFaceTB/SmolLM3-3B"
# The calls do not depend on each other, since this model makes all its calls at once.
QUESTION = "What is the temperature in Trondheim, and how many of product 7 are in stock?"
TOOLS = [
    {
        "name": "get_temperature",
        "description": "Gets the current temperature in a city.",
        "parameters": record(city={"type": "string"}),
    },
    {
        "name": "get_stock",
        "description": "Gets how many of a product are in stock.",
        "parameters": record(product_id={"type": "integer"}),
    },
]
MOST_TURNS = 4


def get_temperature(city):
    return {"celsius": -13} if city == "Trondheim" else {"error": "no such city"}


def get_stock(product_id):
    return {"in_stock": 482} if product_id == 7 else {"error": "no such product"}


@pytest.fixture(scope="module", params=["transformers", "gguf", "llama-cpp"])
def client(request):
    if request.param == "llama-cpp":
        model = [artifacts.gguf_model("q8_0", MODEL), "--backend=llama-cpp"]
    elif request.param == "gguf":
        model = [artifacts.gguf_model("q4_k_m", MODEL)]
    else:
        model = [MODEL, "--quantize", "int8", "--device", "cpu"]
    with ServerProcess(*model, "--context-length", 4096) as server:
        yield server.client


@pytest.mark.parametrize("thinking", [False, True], ids=["not thinking", "thinking"])
def test_the_loop_ends_with_an_answer_that_needs_both_tools(client, thinking):
    described = client.get_model()
    assert (described.tool_format, described.reasoning_format) == ("hermes", "think")
    functions = {each.__name__: each for each in (get_temperature, get_stock)}
    options = {"tools": TOOLS, "template_args": {"enable_thinking": thinking}, "temperature": 0}
    messages, answers = user(QUESTION), []
    while len(answers) < MOST_TURNS and (not answers or answers[-1].tool_calls):
        answer = client.complete(
            messages=messages, max_tokens=1000, max_reasoning_tokens=600, **options
        )
        print(answer.usage.cached_tokens, answer.message)
        answers.append(answer)
        messages.append(answer.message)
        for call in answer.tool_calls:
            result = functions[call.name](**json.loads(call.arguments))
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)}
            )

    assert answer.finish_reason == FinishReason.FINISH_REASON_EOS
    assert "13" in answer.text
    assert "482" in answer.text
    assert {call.name for each in answers for call in each.tool_calls} == functions.keys()
    assert any(each.reasoning for each in answers) == thinking
