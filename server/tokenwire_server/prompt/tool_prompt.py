"""Tools for a template that knows of none, such as SmolLM2's: they become ordinary messages."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenwire_server.prompt.template import Message
from tokenwire_server.stream.formats import ToolFormat

_INSTRUCTIONS = """\
You compose function calls. Given a question and some functions, make the call or calls that \
answer it. If no function fits, or the question lacks an argument that is required, say so instead.

These are the tools that you can use:
<tools>{tools}</tools>

Write the calls in exactly this format, with arguments of the right types and no other text:
{example}"""
# Words, since a small model copies a tag into its answer.
_RESULT = "The function returned: "
# Without it, a small model that has just seen a call writes the same one again.
_ASK_FOR_WORDS = "\nNow answer my question in a plain sentence."
_EXAMPLE_CALL = ("function_name", '{"argument1": "value1", "argument2": "value2"}')


def spell_out_tools(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], syntax: ToolFormat
) -> list[Message]:
    plain: list[Message] = []
    for index, message in enumerate(messages):
        content = message["content"]
        if calls := message.get("tool_calls"):
            functions = [call["function"] for call in calls]
            written = syntax.write([(f["name"], _dumps(f["arguments"])) for f in functions])
            plain.append({"role": "assistant", "content": content + written})
        elif message["role"] != "tool":
            plain.append(message)
        elif index and messages[index - 1]["role"] == "tool":
            plain[-1]["content"] += f"\n{_RESULT}{content}"
        else:
            plain.append({"role": "user", "content": _RESULT + content})
    if not tools:
        if messages[-1]["role"] == "tool":
            plain[-1]["content"] += _ASK_FOR_WORDS
        return plain
    system = _INSTRUCTIONS.format(tools=_dumps(tools), example=syntax.write([_EXAMPLE_CALL]))
    if plain[0]["role"] == "system":
        system = f"{plain.pop(0)['content']}\n\n{system}"
    return [{"role": "system", "content": system}, *plain]


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
