"""The cases as OpenAI chat requests with their right values, and the grading of an answer."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

# The longest right answer takes 74 tokens when it is indented.
MAX_ANSWER_TOKENS = 192


@dataclass(frozen=True)
class Case:
    """A request and its right value: the extracted object, or a list of calls."""

    name: str
    kind: str
    request: Json
    expected: Any

    def accepts(self, message: Json) -> bool:
        """Tell whether an assistant's message holds exactly the right value."""
        try:
            value = _calls(message) if "tools" in self.request else _content(message)
        except json.JSONDecodeError:
            return False
        return _equal(value, self.expected)


def load_cases() -> list[Case]:
    return [*_extractions(), *_tool_calls()]


def _extractions() -> Iterator[Case]:
    for title, group in _read("extraction.toml").items():
        kind, task, cases = (group.pop(key) for key in ("kind", "task", "cases"))
        schema = {"name": title, "schema": {"type": "object", **group}}
        response_format = {"type": "json_schema", "json_schema": schema}
        for number, (text, value) in enumerate(cases, 1):
            request = _request(f'{task}: "{text}"', response_format=response_format)
            yield Case(f"extract/{title}-{number}", kind, request, value)


def _tool_calls() -> Iterator[Case]:
    for title, group in _read("tool_calls.toml").items():
        tools = {name: _tool(name, **fields) for name, fields in group["tools"].items()}
        for number, (choice, text, name, arguments) in enumerate(group["cases"], 1):
            named = choice == "named"
            request = _request(
                text,
                tools=[tools[name]] if named else list(tools.values()),
                tool_choice={"type": "function", "function": {"name": name}} if named else choice,
                parallel_tool_calls=False,
            )
            calls = [{"name": name, "arguments": arguments}]
            yield Case(f"{choice}/{title}-{number}", f"{choice} call", request, calls)


def _read(name: str) -> Json:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def _tool(name: str, description: str, **schema: object) -> Json:
    parameters = {"type": "object", **schema}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _request(question: str, **fields: object) -> Json:
    messages = [{"role": "user", "content": question}]
    return {"messages": messages, "temperature": 0, "max_tokens": MAX_ANSWER_TOKENS, **fields}


def _content(message: Json) -> Any:
    return json.loads(message.get("content") or "")


def _calls(message: Json) -> list[Json]:
    functions = (call["function"] for call in message.get("tool_calls") or ())
    return [{"name": f["name"], "arguments": json.loads(f["arguments"])} for f in functions]


def _equal(left: Any, right: Any) -> bool:
    """Compare as JSON does: 40 equals 40.0, but `true` does not equal 1 as it does in Python."""
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(_equal(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_equal, left, right))
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)
