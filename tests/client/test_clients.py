"""The Python clients, against a real server."""

import asyncio
import json
import pickle
from typing import Literal

import grpc
import pydantic
import pytest

from tests.support.reference import user
from tests.support.servers import refused
from tokenwire import AsyncClient, Client, Completion, IncompleteAnswer, TokenwireError
from tokenwire.v1 import generation_pb2 as pb

STORY = "Once upon a time"


def test_the_async_client(server, reference):
    ids = reference.ids(STORY)
    expected = reference.text(reference.greedy(ids, 8))
    options = {"temperature": 0, "max_tokens": 8}

    async def run():
        async with AsyncClient(server.target) as client:
            assert await client.health()
            assert (await client.get_model()).model == "smol"
            assert (await client.tokenize(STORY)).token_ids == ids
            assert await client.detokenize(ids) == STORY
            assert (await client.complete(STORY, **options)).text == expected
            assert (
                "".join([chunk.text async for chunk in client.generate(STORY, **options)])
                == expected
            )
            with refused("INVALID_ARGUMENT", "INVALID_FIELD", "sampling.top_p"):
                await anext(client.generate(STORY, top_p=2))
            async for _ in client.generate(STORY, suppress_eos=True, request_id="async-break"):
                break
            assert (await asyncio.to_thread(server.logged, "async-break"))["status"] == "CANCELLED"

    asyncio.run(run())


def test_leaving_the_loop_cancels_the_call(server):
    for _ in server.client.generate(STORY, suppress_eos=True, request_id="break"):
        break
    assert server.logged("break")["status"] == "CANCELLED"


@pytest.mark.parametrize(
    ("options", "kind", "complaint"),
    [
        ({}, TypeError, "exactly one of prompt, messages, tokens"),
        ({"prompt": "a", "tokens": [1]}, TypeError, "exactly one of"),
        ({"prompt": "a", "max_new_tokens": 1}, TypeError, "unknown option 'max_new_tokens'"),
        ({"prompt": "a", "temperature": "hot"}, TypeError, "^temperature: "),
        ({"prompt": "a", "seed": -1}, ValueError, "^seed: "),
        ({"prompt": "a", "truncation": "left"}, ValueError, "not one of keep_end"),
        ({"prompt": "a", "continue_final_message": True}, TypeError, "needs messages"),
        ({"prompt": "a", "regex": "a", "choices": ["a"]}, TypeError, "only one of choices, regex"),
        ({"messages": ["Hi"]}, TypeError, "expected a dict"),
        ({"messages": [{"role": "human", "content": "Hi"}]}, ValueError, "'human' is not one of"),
        ({"messages": [{**user("Hi")[0], "text": "x"}]}, ValueError, "text"),
    ],
)
def test_a_mistake_in_the_arguments_is_named_at_the_call(server, options, kind, complaint):
    with pytest.raises(kind, match=complaint):
        server.client.generate(**options)


def test_an_error_survives_a_trip_to_another_process(server):
    with pytest.raises(TokenwireError) as caught:
        server.client.complete("a", top_k=-1)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.code, copy.field) == (grpc.StatusCode.INVALID_ARGUMENT, "sampling.top_k")
    assert str(copy) == "INVALID_ARGUMENT: sampling.top_k: must be 0 or more, not -1"


def test_no_server(tmp_path):
    with Client(f"unix:{tmp_path}/none") as client, refused("UNAVAILABLE", ""):
        client.get_model()


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=4)
    model_config = pydantic.ConfigDict(extra="forbid")


def test_a_schema_gives_the_parsed_object_or_an_error_if_it_was_cut(server):
    pet = server.client.complete("A pet: ", json_schema=Pet).parsed
    assert isinstance(pet, Pet)
    schema = Pet.model_json_schema()
    assert server.client.complete("A pet: ", json_schema=schema).parsed.keys() == {"kind", "legs"}
    chunks = server.client.generate("A pet: ", json_schema=Pet)
    assert isinstance(Completion.join(chunks, Pet).parsed, Pet)
    cut = server.client.complete("A pet: ", json_schema=Pet, max_tokens=3)
    with pytest.raises(IncompleteAnswer, match="MAX_TOKENS") as caught:
        _ = cut.parsed
    assert caught.value.text == cut.text != ""


def test_a_completion_names_its_finish_reason_and_has_its_logprobs(server, reference):
    answer = server.client.complete(
        STORY, max_tokens=2, min_tokens=2, logprobs=0, prompt_logprobs=0
    )
    reason = pickle.loads(pickle.dumps(answer.finish_reason))
    assert str(reason) == f"{reason}" == "FINISH_REASON_MAX_TOKENS"
    assert reason == json.loads(json.dumps(reason)) == pb.FINISH_REASON_MAX_TOKENS
    assert str(Completion.join([pb.GenerateResponse(finish_reason=99)]).finish_reason) == "99"
    assert [score.token_id for score in answer.logprobs] == answer.token_ids
    assert [score.token_id for score in answer.prompt_logprobs] == reference.ids(STORY)


def test_tool_call_deltas_join_into_whole_calls():
    deltas = [
        {"index": 0, "id": "a", "name": "f", "arguments": '{"x"'},
        {"index": 1, "id": "b", "name": "g", "arguments": "{}"},
        {"index": 0, "arguments": ": 1}"},
    ]
    answer = Completion.join(pb.GenerateResponse(tool_calls=[delta]) for delta in deltas)
    assert answer.message["tool_calls"] == [
        {"id": "a", "name": "f", "arguments": '{"x": 1}'},
        {"id": "b", "name": "g", "arguments": "{}"},
    ]
