"""The real chat templates in llama.cpp's source, and a tokenizer with their markers."""

from transformers import AutoTokenizer

from tokenwire_backends.loading.tokenizer import HubTokenizer
from tools.artifacts import llama_cpp_source


def real_templates():
    folder = llama_cpp_source() / "models/templates"
    return {path.stem: path.read_text() for path in sorted(folder.glob("*.jinja"))}


def with_markers(folder, markers, *, special):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(markers), special_tokens=special)
    return HubTokenizer(tokenizer, len(tokenizer))
