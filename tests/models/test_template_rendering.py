"""Each chat template in llama.cpp's source, against what transformers makes of it."""

import re
from datetime import datetime
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from tests.support.real_templates import chat_format, real_templates, with_markers
from tests.support.reference import user
from tokenwire._requests import tokenize_request
from tokenwire_server.api.grpc.requests import decode
from tokenwire_server.core.errors import CallError
from tokenwire_server.preprocess.chat.format import ChatFormat
from tokenwire_server.preprocess.chat.template import ChatTemplate
from tokenwire_server.preprocess.extensions import Hooks
from tokenwire_server.preprocess.prompt import LengthBudget, PromptBuilder

NOW = datetime(2030, 1, 2, 3, 4, 5)
CHAT = [*user("Hi <b>é</b> [1]"), {"role": "assistant", "content": "Hello."}, *user(" Why?\n")]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Which."}}}
TOOL = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
CALL = {"id": "abcdefghi", "type": "function"} | {
    "function": {"name": "weather", "arguments": {"city": "Zürich"}}
}
TOOL_CHAT = [
    *user("Rain?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Yes", "tool_call_id": "abcdefghi", "name": "weather"},
]


@pytest.fixture(scope="module")
def render(chat_model, reference):
    """Give our rendering and that of transformers, or `None` where the template refuses."""
    # Whatever looks like a special token in any template is made one, so that the guard is tested.
    markers = set(
        re.findall(r"<[|｜]\w+[|｜]>|\[/?[A-Z_]{4,}\]", "".join(real_templates().values()))
    )
    tokenizer = with_markers(chat_model("transformers"), sorted(markers), special=True)
    tokenizer.encode_plain("", after_special=False)
    model, hooks = SimpleNamespace(gives_tokens=True), Hooks([])

    class Stopped(datetime):
        now = staticmethod(lambda: NOW)

    def both(source, messages, tools=None):
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(chat_template_utils, "datetime", Stopped)
                theirs = reference.tokenizer.apply_chat_template(
                    messages,
                    tools,
                    chat_template=source,
                    tokenize=False,
                    add_generation_prompt=True,
                )
        except Exception:
            theirs = None
        sent = tokenize_request(None, {"messages": messages, "tools": tools})
        request = decode(type(sent), sent.SerializeToString())
        try:
            named = tokenizer.vocabulary.named_tokens
            chat = ChatFormat(ChatTemplate(source), None, named, "auto", "auto")
            builder = PromptBuilder(model, tokenizer, chat)
            prompt = builder.tokenize(builder.render(request, hooks, NOW), LengthBudget())
            return prompt.text, theirs
        except CallError:
            return None, theirs

    return both


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_plain_conversation_renders_as_in_transformers(render, system):
    results = {name: render(source, [*system, *CHAT]) for name, source in real_templates().items()}
    # Where transformers refuses a conversation or drops a part of it, Tokenwire rewrites it.
    whole = {name: pair for name, pair in results.items() if holds(pair[1], [*system, *CHAT])}
    assert [name for name, (ours, theirs) in whole.items() if ours != theirs] == []
    assert len(whole) >= 70


def test_tools_and_their_results_render_as_in_transformers(render):
    tools, compared = [{"type": "function", "function": TOOL}], 0
    for name, source in real_templates().items():
        if (syntax := chat_format(name).calls) and not syntax.history_id:
            ours, theirs = render(source, TOOL_CHAT, tools)
            if holds(theirs, TOOL_CHAT) and "Tells it." in theirs and "rich" in theirs:
                # Functionary 3.1's template escapes its tools for HTML by accident.
                assert ours == theirs.replace("&#34;", '"'), name
                compared += 1
    assert compared >= 50


def holds(rendered, messages):
    return rendered and all(message["content"].strip() in rendered for message in messages)


@pytest.mark.parametrize(
    ("name", "tools", "reasoning"),
    [
        ("NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use", "hermes", ""),
        ("Qwen-Qwen2.5-7B-Instruct", "hermes", ""),
        ("Qwen-Qwen3-0.6B", "hermes", "think"),
        ("HuggingFaceTB-SmolLM3-3B", "hermes", "think"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama3", ""),
        ("mistralai-Mistral-Nemo-Instruct-2407", "mistral", ""),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral-args", ""),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral-args", "mistral"),
        # These use Hermes' tags around another syntax.
        ("Qwen3-Coder", "qwen-xml", ""),
        ("GLM-4.6", "glm-4.5", "think"),
        ("GLM-4.7-Flash", "glm-4.7", "think"),
        ("ByteDance-Seed-OSS", "seed", "seed"),
        ("google-gemma-4-31B-it", "gemma4", "gemma4"),
        ("openai-gpt-oss-120b", "harmony", "harmony"),
        ("deepseek-ai-DeepSeek-V3.1", "deepseek-v3.1", "think"),
        ("Kimi-K2-Thinking", "kimi-k2", "think"),
        ("LFM2-8B-A1B", "lfm2", ""),
        ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "command-r", "command-r"),
        ("microsoft-Phi-3.5-mini-instruct", "", ""),
        ("google-gemma-2-2b-it", "", ""),
    ],
)
def test_formats_are_detected_from_the_template(name, tools, reasoning):
    detected = chat_format(name)
    assert (detected.tool_format, detected.reasoning_format) == (tools, reasoning)
