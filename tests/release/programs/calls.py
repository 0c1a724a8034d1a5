"""Make the same calls with both Python clients, and print what a caller relies on in each."""

import asyncio
import inspect
import json
import sys

from google.protobuf.json_format import MessageToDict

from tokenwire import AsyncClient, Client, Completion, FinishReason, TokenwireError

STORY = "Once upon a time"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
SHORT = {"temperature": 0, "max_tokens": 4}


def summary(answer):
    return {
        "message": answer.message,
        "token_ids": answer.token_ids,
        "finish_reason": FinishReason.Name(answer.finish_reason),
        "usage": [answer.usage.prompt_tokens, answer.usage.completion_tokens],
    }


async def settled(result):
    """Wait for the result of either client, and read a stream to its end."""
    if inspect.isasyncgen(result):
        return [chunk async for chunk in result]
    if inspect.isgenerator(result):
        return list(result)
    return await result if inspect.isawaitable(result) else result


async def refusal(method, *arguments, **options):
    try:
        await settled(method(*arguments, **options))
    except TokenwireError as error:
        return [error.code.name, error.reason, error.field]
    raise AssertionError("the call was not refused")


async def observe(client):
    chunks = await settled(client.generate(STORY, **SHORT))
    sampled = await settled(client.complete(STORY, temperature=0.8, seed=7, max_tokens=4))
    chat = await settled(client.complete(messages=CHAT, **SHORT))
    held = await settled(client.complete(messages=CHAT, json_schema=SCHEMA, temperature=0))
    scored = await settled(client.complete(STORY, logprobs=2, **SHORT))
    scores = [s for score in scored.choices[0].logprobs for s in (score, *score.alternatives)]
    tokens = await settled(client.tokenize(messages=CHAT))
    model = MessageToDict(await settled(client.get_model()), preserving_proto_field_name=True)
    facts = ("model", "backend", "context_length", "vocab_size", "defaults")
    seen = {
        "generate": summary(Completion.join(chunks)),
        "complete": summary(sampled),
        "chat": summary(chat),
        "constraint": held.parsed,
        "scored_tokens": [[score.token_id, score.token_bytes.hex()] for score in scores],
        "logprobs": [score.logprob for score in scores],
        "tokenize": [list(tokens.token_ids), tokens.text],
        "detokenize": await settled(client.detokenize(tokens.token_ids)),
        "get_model": {name: model[name] for name in facts},
        "capabilities": model["capabilities"],
        "health": [await settled(client.health(service)) for service in ("", "liveness")],
        "bad_value": await refusal(client.complete, STORY, top_p=2),
        "long_prompt": await refusal(client.generate, tokens=[100] * model["context_length"]),
    }
    await settled(client.close())
    return seen


async def main(target):
    kinds = (Client, AsyncClient)
    print(json.dumps({kind.__name__: await observe(kind(target)) for kind in kinds}))


asyncio.run(main(sys.argv[1]))
