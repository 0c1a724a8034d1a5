"""A whole round trip: the model calls a tool, we run it, and the model answers from its result.

tokenwire serve HuggingFaceTB/SmolLM2-1.7B-Instruct
python examples/tool_round_trip.py [TARGET]
"""

import json
import sys

from tokenwire import Client, Message, Tool

WEATHER: Tool = {
    "name": "get_weather",
    "description": "Gets the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "The name of the city."}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


def get_weather(city: str) -> str:
    return f"It is snowing in {city}, at -4 degrees Celsius."


def main(target: str = "localhost:50051") -> None:
    messages: list[Message] = [{"role": "user", "content": "What is the weather in Oslo?"}]
    with Client(target) as client:
        answer = client.complete(messages=messages, tools=[WEATHER], temperature=0, max_tokens=200)
        if answer.tool_calls:
            messages.append(answer.message)
            for call in answer.tool_calls:
                print(f"call: {call.name}({call.arguments})")
                result = get_weather(**json.loads(call.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            # If it were offered the tools again, a model this small would only call them again.
            answer = client.complete(messages=messages, temperature=0, max_tokens=200)
        print(f"answer: {answer.text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
