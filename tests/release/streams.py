"""The requests whose streams are stored for each release, and the servers that answer them."""

import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from tests.release.releases import install_parrots
from tests.support.real_templates import real_templates
from tests.support.reference import user
from tokenwire import Completion
from tools.artifacts import hub_model

FOLDER = Path(__file__).parent / "recordings"

# Each parrot has a chat template of llama.cpp's source or its own, and starts with this answer.
_PARROTS = {
    "qwen": (
        "Qwen-Qwen3-0.6B",
        '<think>\nA\n\nB\n</think>\n\nC\n\nD\n<tool_call>\n{"name": "f"}\n</tool_call>\nE',
    ),
    # Version 1 began before this template's formats were known, and so with another fingerprint.
    "gpt-oss": ("openai-gpt-oss-120b", "<|channel|>analysis<|message|>A<|end|>"),
    "json": (None, '{"a":1,"b":2}.'),
}
_SAMPLED = {"temperature": 1.2, "top_k": 50, "seed": 7, "frequency_penalty": 2, "max_tokens": 6}
_TOOL = {"name": "f", "description": "Does it.", "parameters": {"type": "object", "properties": {}}}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}

# Each case has its server and its request.
CASES = {
    "sampled": ("smol", {"prompt": "Once upon a time"} | _SAMPLED),
    "chat": ("smol", {"messages": user("Name a colour.")} | _SAMPLED),
    "retokenized": ("smol", {"prompt": "Stock:\n\n1. pears    17"} | _SAMPLED),
    "call": (
        "qwen",
        {"messages": user("Hi"), "tools": [_TOOL], "max_tokens": len(_PARROTS["qwen"][1])},
    ),
    "channels": ("gpt-oss", {"messages": user("Hi"), "max_tokens": len(_PARROTS["gpt-oss"][1])}),
    "token ids": ("json", {"tokens": [65, 66], "stop": "}.A"}),
    "schema": ("json", {"prompt": "Go", "json_schema": _SCHEMA | {"additionalProperties": True}}),
    "unlisted key": ("json", {"prompt": "Go", "json_schema": _SCHEMA}),
}


@contextmanager
def serving(source):
    """Give a function that returns the client of a case's server, which runs on `source`."""
    with ExitStack() as stack:
        site = install_parrots(Path(stack.enter_context(tempfile.TemporaryDirectory())))

        def arguments(server):
            if server == "smol":
                return hub_model(), "--device=cpu", "--dtype=float32", "--max-concurrent=1"
            template, answer = _PARROTS[server]
            flags = ["polly", "--backend=token-parrot", f"--engine-arg=greeting={answer}"]
            if template:
                (site / template).write_text(real_templates()[template])
                flags += ["--chat-template", site / template]
            return flags

        @cache
        def client_of(server):
            started = source.serve(*arguments(server), "--context-length=2000", path=[site])
            return stack.enter_context(started).client

        yield client_of


def resumed(client, request, stream, cut):
    """Return the rest of a stream whose first `cut` tokens have arrived."""
    held = {"resume_token": stream["resume_token"], "token_ids": stream["token_ids"][:cut]}
    return Completion.join(client.generate(**request, resume=held))
