"""Call a server through LiteLLM, whole and streamed, and print what LiteLLM made of it."""

import json
import sys

import litellm

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Get the weather in a city.", "parameters": CITY}

given = json.loads(sys.argv[1])


def complete(content, max_tokens=given["max_tokens"], **options):
    return litellm.completion(
        model=f"{given['provider']}/smol",
        messages=[{"role": "user", "content": content}],
        # LiteLLM adds the version to Anthropic's address by itself.
        api_base=given["base_url"].removesuffix("/v1" if given["provider"] == "anthropic" else ""),
        api_key="unused",
        temperature=0,
        max_tokens=max_tokens,
        max_retries=0,
        **options,
    )


def call_tool(stream):
    answer = complete(
        "What is the weather in Oslo?",
        max_tokens=100,
        tools=[{"type": "function", "function": WEATHER}],
        tool_choice={"type": "function", "function": {"name": "weather"}},
        stream=stream,
    )
    (choice,) = (litellm.stream_chunk_builder(list(answer)) if stream else answer).choices
    functions = [call.function for call in choice.message.tool_calls]
    calls = [[function.name, json.loads(function.arguments)] for function in functions]
    return {"finish": choice.finish_reason, "calls": calls}


def overflow(stream):
    try:
        list(complete(given["overlong"], stream=stream))
    except Exception as error:
        return [type(error).__name__, str(error)]
    return [None, "there was no error"]


answer, chunks = complete(given["question"]), complete(given["question"], stream=True)
results = {
    "text": answer.choices[0].message.content,
    "tokens": [answer.usage.prompt_tokens, answer.usage.completion_tokens],
    "streamed": "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
    "tool": call_tool(stream=False),
    "tool stream": call_tool(stream=True),
    "overflow": overflow(stream=False),
    "overflow stream": overflow(stream=True),
}
print(json.dumps(results))
