"""The parser against the raw outputs and expected parses in the `canitoolcall` package."""

import json
from functools import cache
from importlib.resources import files

from tests.support.parsing import output_format, parse
from tokenwire_server.core.types import Chat
from tokenwire_server.formats.registry import REASONING_FORMATS

# The first part of a model's name that is here gives its tool and reasoning formats.
FORMATS = {
    "DeepSeek-V3-0324": ("deepseek-v3", None),
    "DeepSeek-V3.1": ("deepseek-v3.1", "think"),
    "DeepSeek-V3.2": ("deepseek-v3.2", "think"),
    "DeepSeek-V4.1": ("deepseek-v4.1", "think"),
    "DeepSeek-V4": ("deepseek-v4", "think"),
    "gemma-4": ("gemma4", "gemma4"),
    "GLM-4.5": ("glm-4.5", "think"),
    "GLM": ("glm-4.7", "think"),
    "gpt-oss": ("harmony", "harmony"),
    "Kimi-K3": ("kimi-k3", "kimi-k3"),
    "Kimi-K2": ("kimi-k2", "think"),
    "Llama-3": ("llama3", None),
    "Llama-4": ("llama4", None),
    "Mistral-7B": ("mistral", None),
    "Magistral-Small-2506": ("mistral-args", "think"),
    "mistralai/": ("mistral-args", "mistral"),
    "Qwen3-0.6B": ("hermes", "think"),
    "Qwen3-4B": ("hermes", "think"),
    "Qwen/": ("qwen-xml", "think"),
}


@cache
def fixtures():
    """Return each fixture with the formats that a server would use for its answer."""
    found = []
    for folder in (files("canitoolcall") / "_data/fixtures").iterdir():
        if not folder.is_dir():
            continue
        models = json.loads((folder / "family.json").read_text())["reference_models"]
        prompts = {model["repo"]: model["default_generation_prompt"] for model in models}
        for file in (each for each in folder.iterdir() if each.name.endswith(".jsonl")):
            for fixture in map(json.loads, file.read_text().strip().split("\n")):
                model = fixture["models"][0]
                calls, name = next(names for part, names in FORMATS.items() if part in model)
                prompt = fixture.get("generation_prompt", prompts.get(model))
                thinking = name and REASONING_FORMATS[name].for_chat(Chat(), prompt or "")
                functions = (tool["function"] for tool in fixture["tools"])
                tools = {each["name"]: each.get("parameters", {}) for each in functions}
                found.append((fixture, {"calls": calls, "thinking": thinking, "tools": tools}))
    return found


def is_exact(fixture, parsed):
    """This is the package's strict equality, by which `1` is `1.0` but not `true`."""
    if not (expected := fixture.get("expected")):
        return not parsed.calls

    def typed(calls):
        return json.dumps(json.loads(json.dumps(calls), parse_int=float), sort_keys=True)

    calls = [(call["name"], call["arguments"]) for call in expected["tool_calls"]]
    texts = (expected["reasoning_content"] or "", expected["content"] or "")
    return texts == (parsed.reasoning, parsed.text) and typed(calls) == typed(parsed.values)


def test_nine_in_ten_parse_exactly():
    missed = [
        fixture["id"]
        for fixture, formats in fixtures()
        if not is_exact(fixture, parse(output_format(**formats), [fixture["raw_output"]]))
    ]
    print(f"{len(fixtures()) - len(missed)} of {len(fixtures())}; missed: {missed}")
    assert len(fixtures()) == 469
    assert len(missed) <= len(fixtures()) / 10


def test_neither_the_cuts_nor_streaming_change_a_parse():
    for fixture, formats in fixtures():
        text, whole, streaming = (
            fixture["raw_output"],
            *(output_format(**formats, **options) for options in ({}, {"stream_from": 0})),
        )
        assert parse(whole, [text]) == parse(whole, text) == parse(streaming, text), fixture["id"]
