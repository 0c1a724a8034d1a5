"""The vendors' SDKs against a real model, as their own manuals use them."""

import asyncio
import json
import sys
from typing import Literal

import agents
import openai
import pytest
import torch
from pydantic import BaseModel

from tests.http.conftest import anthropic_client, openai_client
from tests.support.reference import user
from tests.support.servers import run_command
from tests.support.snippets import snippets

QUESTION = user("Name a colour.")


class Verdict(BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool


class Weather(BaseModel):
    city: Literal["Oslo", "Lima"]


@pytest.fixture(scope="module")
def greedy(smol, reference):
    answer = smol.client.complete(messages=QUESTION, temperature=0, max_tokens=8)
    reference.assert_greedy(QUESTION, answer.token_ids, 8)
    return answer


def test_chat_completions(smol, greedy):
    chat = openai_client(smol).chat.completions
    request = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 8}
    whole = chat.create(**request)
    with chat.stream(**request, stream_options={"include_usage": True}) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
        streamed = stream.current_completion_snapshot
    assert text == whole.choices[0].message.content == greedy.text
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert whole.usage.prompt_tokens == greedy.usage.prompt_tokens
    assert whole.usage.completion_tokens == len(greedy.token_ids)


def test_a_prompt_that_came_over_grpc_is_cached_for_http(smol, engines):
    messages = user("One prefix cache serves both. " * 8)
    first = smol.client.complete(messages=messages, max_tokens=1)
    chat = openai_client(smol).chat.completions
    usage = chat.create(model="smol", messages=messages, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 32
    again = anthropic_client(smol).messages.create(model="smol", messages=messages, max_tokens=1)
    assert again.usage.cache_read_input_tokens > usage.prompt_tokens - 32
    assert again.usage.input_tokens + again.usage.cache_read_input_tokens == usage.prompt_tokens


def test_logprobs_are_those_of_a_forward_pass(smol, reference, greedy):
    options = {"temperature": 0, "max_tokens": 8, "logprobs": True, "top_logprobs": 2}
    answer = openai_client(smol).chat.completions.create(model="smol", messages=QUESTION, **options)
    ids = reference.ids(QUESTION)
    rows = torch.from_numpy(reference.logits([*ids, *greedy.token_ids])).log_softmax(-1)
    entries = answer.choices[0].logprobs.content
    for entry, row in zip(entries, rows[len(ids) - 1 : -1], strict=True):
        scores, best = row.topk(2)
        assert [top.token for top in entry.top_logprobs] == [
            reference.text([token], special=True) for token in best
        ]
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(scores, abs=0.01)
        assert bytes(entry.bytes).decode() == entry.token == entry.top_logprobs[0].token


def test_responses(smol, greedy):
    responses = openai_client(smol).responses
    request = {"model": "smol", "input": QUESTION, "temperature": 0, "max_output_tokens": 8}
    with responses.stream(**request) as stream:
        text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
    assert text == responses.create(**request).output_text == greedy.text


def test_messages(smol, greedy):
    messages = anthropic_client(smol).messages
    request = {"model": "smol", "messages": QUESTION}
    options = {"max_tokens": 8, "extra_body": {"temperature": 0}}
    with messages.stream(**request, **options) as stream:
        text = "".join(stream.text_stream)
    assert text == messages.create(**request, **options).content[0].text == greedy.text
    assert messages.count_tokens(**request).input_tokens == greedy.usage.prompt_tokens


def test_each_parse_helper_gives_an_instance(smol):
    client, asked = openai_client(smol), user("I won! How do I feel?")
    chat = client.chat.completions.parse(model="smol", messages=asked, response_format=Verdict)
    response = client.responses.parse(model="smol", input=asked, text_format=Verdict)
    message = anthropic_client(smol).messages.parse(
        model="smol", messages=asked, output_format=Verdict, max_tokens=99
    )
    parsed = (chat.choices[0].message.parsed, response.output_parsed, message.parsed_output)
    assert [type(each) for each in parsed] == [Verdict] * 3


def test_a_strict_tool_streams_into_its_parsed_arguments(smol):
    with openai_client(smol).chat.completions.stream(
        model="smol",
        messages=user("What is the weather in Lima?"),
        tools=[openai.pydantic_function_tool(Weather)],
        tool_choice={"type": "function", "function": {"name": "Weather"}},
        temperature=0,
    ) as stream:
        [choice] = stream.get_final_completion().choices
    assert choice.finish_reason == "tool_calls"
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Weather)


@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
def test_an_agent_calls_its_tool_and_answers(smol, api, streams):
    agents.set_tracing_disabled(True)  # It would send each run to OpenAI.
    cities = []

    # The model is too small to decide on a call, so it must make one, and then can make no more.
    @agents.function_tool(is_enabled=lambda *_: not cities)
    def weather(city: Literal["Oslo", "Lima"]) -> str:
        """Tell the weather in a city."""
        cities.append(city)
        return "It snows."

    async def run():
        async with openai_client(smol, openai.AsyncOpenAI) as client:
            settings = agents.ModelSettings(
                tool_choice="required", parallel_tool_calls=False, temperature=0, max_tokens=200
            )
            agent = agents.Agent(
                "forecaster",
                model=api("smol", client),
                tools=[weather],
                model_settings=settings,
                output_type=Verdict,
            )
            if not streams:
                return await agents.Runner.run(agent, "What is the weather in Oslo?")
            result = agents.Runner.run_streamed(agent, "What is the weather in Oslo?")
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    call, output = result.to_input_list()[1:3]
    assert json.loads(call["arguments"]) == {"city": cities[0]}
    assert (output["call_id"], output["output"]) == (call["call_id"], "It snows.")
    assert isinstance(result.final_output, Verdict)


def test_the_manuals_snippet(smol):
    [program] = snippets("docs/http.md", "python")
    program = program.replace("http://localhost:8000", smol.url)
    result = run_command("-c", program, command=[sys.executable])
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) >= 2
