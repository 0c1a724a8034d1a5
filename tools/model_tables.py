"""The rows of the page of supported models, from the lists that the tests hold true."""

import tomllib
from collections import defaultdict
from functools import cache

from tests.support.transformers_families import FAMILIES
from tokenwire_backends.loading.gguf.file import TENSOR_TYPES
from tokenwire_backends.loading.gguf.words import PRE_TOKENIZERS
from tokenwire_backends.transformers.gguf.architectures import ARCHITECTURES
from tokenwire_server.formats.registry import REASONING_FORMATS, TOOL_FORMATS
from tokenwire_server.preprocess.chat.format import ChatFormat
from tokenwire_server.preprocess.chat.template import ChatTemplate
from tools.artifacts import llama_cpp_source
from tools.workspace import ROOT

Rows = list[tuple[str, ...]]

_EXAMPLE = [{"name": "f", "arguments": {"k": "v"}}]
_SPEECH_MODELS = ("moshi", "pockettts", "qwen3tts", "zonos3")


def tool_formats() -> Rows:
    templates = _templates_by("tool_format")
    rows = [
        (f"`{name}`", _code(syntax.write(_EXAMPLE)), ", ".join(templates[name]))
        for name, syntax in TOOL_FORMATS.items()
    ]
    return [*rows, ("none", "", ", ".join(templates[""]))]


def reasoning_formats() -> Rows:
    templates = _templates_by("reasoning_format")
    return [
        (f"`{name}`", _code(f"{syntax.opener}…{syntax.closer}"), str(len(templates[name])))
        for name, syntax in REASONING_FORMATS.items()
    ]


def transformers_architectures() -> Rows:
    groups = defaultdict(list)
    for family in FAMILIES:
        kinds = ["multimodal"] * family.multimodal + ["recurrent or hybrid"] * family.recurrent
        groups[", ".join(kinds) or "attention", f"`{family.path}`"].append(family.name)
    return [(*key, ", ".join(names)) for key, names in groups.items()]


def gguf_support() -> Rows:
    return [
        ("architectures", ", ".join(ARCHITECTURES)),
        ("tensor types", ", ".join(kind.name for kind in TENSOR_TYPES.values())),
        ("tokenizers", f"SentencePiece, Gemma 4's, and BPE with {', '.join(PRE_TOKENIZERS)}"),
    ]


def llama_cpp_architectures() -> Rows:
    lists = tomllib.loads((ROOT / "tests/models/llama_cpp_architectures.toml").read_text())
    return [
        (kind, ", ".join(name for name in names if name not in _SPEECH_MODELS))
        for kind, names in lists.items()
    ]


def _templates_by(attribute: str) -> defaultdict[str, list[str]]:
    groups = defaultdict(list)
    for name, formats in _templates().items():
        groups[getattr(formats, attribute)].append(name)
    return groups


@cache
def _templates() -> dict[str, ChatFormat]:
    """Return the formats of each template in llama.cpp's source that mentions tools."""
    paths = sorted((llama_cpp_source() / "models/templates").glob("*.jinja"))
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return {
        path.stem: ChatFormat(ChatTemplate(source), None, tokens, "auto", "auto")
        for path in paths
        if "tool" in (source := path.read_text())
    }


def _code(text: str) -> str:
    return f"`` {' '.join(text.split())} ``" if "`" in text else f"`{' '.join(text.split())}`"
