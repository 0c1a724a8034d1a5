"""Tool calls whose arguments are a JSON object, as Hermes, Llama 3 and Mistral write them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from tokenwire_server.core.types import Chat, ToolCall, ToolMode
from tokenwire_server.formats import base
from tokenwire_server.formats.base import Entry, Format, Grammar, TemplateProbe
from tokenwire_server.formats.json_call_parser import JsonCallParser

_INSTRUCTIONS = """\
You compose function calls. Given a question and some functions, make the call or calls that \
answer it. If no function fits, or the question lacks an argument that is required, say so instead.

These are the tools that you can use:
<tools>{tools}</tools>

Write the calls in exactly this format, with arguments of the right types and no other text:
{example}"""
_EXAMPLE_CALL = {
    "name": "function_name",
    "arguments": {"argument1": "value1", "argument2": "value2"},
}
# This is in words, since a small model copies a tag into its answer.
_RESULT = "The function returned: "
# Without it, a small model that has just seen a call writes the same one again.
_ASK_FOR_WORDS = "\nNow answer my question in a plain sentence."

_dumps = partial(json.dumps, ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class JsonCallFormat(Format):
    """A block is `opener`, `before`, a call or a JSON list of calls, `after` and `closer`.

    A call is `head` with its name for NAME, the arguments, and `tail`.
    """

    opener: str
    closer: str = ""
    before: str = ""
    after: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    between: str | None = ""  # It joins two blocks, unless the model makes one call at a time.
    listed: bool = False  # All calls share one block.
    bare: bool = False  # A call that starts the answer needs no opener.
    inner_markers: tuple[str, ...] = ()
    template_hash: str = ""  # A template that takes no tools can be known only by its hash.
    tools: frozenset[str] = frozenset()  # These are the names that one answer may call.

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.closer, *self.inner_markers)))

    def detect(self, template: TemplateProbe) -> int:
        """See whether this format's parser gets back the call that the template wrote."""
        if template.trial is None:
            return template.hash == self.template_hash
        bare_start = self.head.partition("NAME")[0] + base.TRIAL_NAME + '", "parameters"'
        block = template.trial[template.trial.rfind(bare_start if self.bare else self.opener) :]
        pieces = replace(self, tools=frozenset([base.TRIAL_NAME])).parser("").feed(block, last=True)
        calls = [json.loads(piece.arguments) for piece in pieces if isinstance(piece, ToolCall)]
        is_list = block.removeprefix(self.opener).lstrip().startswith("[")
        return calls == [base.TRIAL_ARGUMENTS] and is_list == self.listed and self.closer in block

    def render(self, messages: Sequence[Entry], tools: Sequence[Entry]) -> list[Entry]:
        plain: list[Entry] = []
        for index, message in enumerate(messages):
            content = message["content"]
            if calls := message.get("tool_calls"):
                written = self._write([call["function"] for call in calls])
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
        system = _INSTRUCTIONS.format(tools=_dumps(tools), example=self._write([_EXAMPLE_CALL]))
        if plain[0]["role"] == "system":
            system = f"{plain.pop(0)['content']}\n\n{system}"
        return [{"role": "system", "content": system}, *plain]

    def for_chat(self, chat: Chat, prompt: str) -> Self | None:
        if not chat.tools or chat.tool_choice.mode is ToolMode.NONE:
            return None
        return replace(self, tools=frozenset(tool.name for tool in chat.tools))

    def parser(self, id_seed: str) -> JsonCallParser:
        return JsonCallParser(self, id_seed)

    def constrain(self, grammar: Grammar) -> None:
        rules, has_text = grammar.rules, "body" in grammar.rules
        # Beside a text, a call needs its opener, or its "{" would commit the lexer to a call.
        start, joint, end = map(grammar.literal, self._delimiters(self.bare and not has_text))
        more = "" if grammar.one_call or self.between is None else f"({joint} call)*"
        rules["answer"] = "body | calls" if has_text else "calls"
        rules["calls"] = f"{start} call {more} {end}"
        calls = []
        for index, (name, arguments) in enumerate(grammar.tool_arguments.items()):
            rules[f"arguments{index}"] = arguments
            head = grammar.literal(self.head.replace("NAME", name))
            calls.append(f"{head} arguments{index} {grammar.literal(self.tail)}")
        rules["call"] = " | ".join(calls)

    def _delimiters(self, bare: bool) -> tuple[str, str, str]:
        """Return what stands before the first call, between two calls, and after the last."""
        start, end = ("" if bare else self.opener) + self.before, self.after + self.closer
        if self.listed:
            return f"{start}[", ", ", f"]{end}"
        return start, end + ("\n" if self.between is None else self.between) + start, end

    def _write(self, functions: Sequence[Entry]) -> str:
        start, joint, end = self._delimiters(self.bare)
        calls = (self.head.replace("NAME", f["name"]) + _dumps(f["arguments"]) for f in functions)
        return start + joint.join(call + self.tail for call in calls) + end
