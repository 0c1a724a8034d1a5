"""The real chat templates in llama.cpp's source, and a tokenizer with their markers."""

from functools import cache

from transformers import AutoTokenizer

from tokenwire_backends.loading.tokenizer import HubTokenizer
from tokenwire_server.preprocess.chat.format import ChatFormat
from tokenwire_server.preprocess.chat.template import ChatTemplate
from tools.artifacts import llama_cpp_source

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


@cache
def real_templates():
    folder = llama_cpp_source() / "models/templates"
    return {path.stem: path.read_text() for path in sorted(folder.glob("*.jinja"))}


@cache
def chat_format(name):
    return ChatFormat(ChatTemplate(real_templates()[name]), None, NAMED_TOKENS, "auto", "auto")


def marker_tokenizers(folder, byte_level, markers):
    """Return a function from "spelled", "added" or "special" to a tokenizer with such markers."""

    @cache
    def build(kind):
        if kind == "spelled":
            return byte_level
        return with_markers(folder, markers, special=kind == "special")

    return build


def with_markers(folder, markers, *, special):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(markers), special_tokens=special)
    return HubTokenizer(tokenizer, len(tokenizer))
