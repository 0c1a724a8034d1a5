"""Call a server in each of ChatOpenAI's usual ways, and print what LangChain made of it."""

import json
import sys
from typing import Literal

from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Person(BaseModel):
    """A person."""

    name: Literal["Ana", "Omar"]
    is_adult: bool


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Oslo", "Lima"]


def describe(message):
    usage = message.usage_metadata
    return {
        "text": message.text,
        "tokens": [usage["input_tokens"], usage["output_tokens"]],
        "tool_calls": message.tool_calls,
        "invalid_tool_calls": message.invalid_tool_calls,
    }


def joined(chunks):
    first, *others = chunks
    return sum(others, first)


def overflow_of(call):
    try:
        call()
    except Exception as error:
        return [isinstance(error, ContextOverflowError), repr(error)]
    return [False, "there was no error"]


given = json.loads(sys.argv[1])


def chat(max_tokens):
    return ChatOpenAI(
        model="smol",
        base_url=given["base_url"],
        api_key="unused",
        temperature=0,
        max_tokens=max_tokens,
        max_retries=0,
        stream_usage=True,
        use_responses_api=given["responses"],
    )


brief, roomy = chat(given["max_tokens"]), chat(100)
forced = roomy.bind_tools([Person, Weather], tool_choice="Weather")
weather = "What is the weather in Oslo?"
results = {
    "invoke": describe(brief.invoke(given["question"])),
    "stream": describe(joined(brief.stream(given["question"]))),
    "structured": roomy.with_structured_output(Person).invoke("Omar is 40.").model_dump(),
    "tool invoke": describe(forced.invoke(weather)),
    "tool stream": describe(joined(forced.stream(weather))),
    "overflow invoke": overflow_of(lambda: brief.invoke(given["overlong"])),
    "overflow stream": overflow_of(lambda: joined(brief.stream(given["overlong"]))),
}
print(json.dumps(results))
