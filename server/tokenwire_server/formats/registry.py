"""The known formats by name, and how one is chosen for a chat template."""

from collections.abc import Mapping

from tokenwire_server.formats.base import Format, TemplateProbe
from tokenwire_server.formats.json_calls import JsonCallFormat
from tokenwire_server.formats.thinking import ThinkingFormat

REASONING_FORMATS = {
    "think": ThinkingFormat("<think>", "</think>", gap="\n\n"),
    "mistral": ThinkingFormat("[THINK]", "[/THINK]"),
    "seed": ThinkingFormat("<seed:think>", "</seed:think>"),
}

TOOL_FORMATS = {
    "hermes": JsonCallFormat(
        opener="<tool_call>", closer="</tool_call>", before="\n", after="\n", between="\n"
    ),
    "smollm2": JsonCallFormat(
        opener="<tool_call>",
        closer="</tool_call>",
        listed=True,
        template_hash="872be49dbb638044ad01b60388f48d469ff2980e5f0dccdc22ec907db54d0788",
    ),
    "mistral": JsonCallFormat(opener="[TOOL_CALLS]", listed=True),
    "mistral-args": JsonCallFormat(
        opener="[TOOL_CALLS]", head="NAME[ARGS]", tail="", inner_markers=("[ARGS]", "[CALL_ID]")
    ),
    "llama3": JsonCallFormat(
        opener="<|python_tag|>", head='{"name": "NAME", "parameters": ', between=None, bare=True
    ),
}


def choose_format(formats: Mapping[str, Format], name: str, template: TemplateProbe) -> str:
    """Resolve "auto" to the first format with the strongest evidence, or to "none"."""
    if name != "auto":
        return name
    evidence = {"none": 0} | {name: each.detect(template) for name, each in formats.items()}
    return max(evidence, key=evidence.__getitem__)
