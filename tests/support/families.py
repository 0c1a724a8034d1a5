"""Serve a real chat template with a model that writes a given text, whatever its tokens."""

import re

from tests.support.real_templates import real_templates
from tests.support.reference import user
from tests.support.schemas import SMALL, record
from tokenwire import Completion

END = 2
PROMPT_OPTIONS = ("tools", "tool_choice", "template_args", "continue_final_message")
# These are the texts in the templates that real vocabularies have as tokens.
_MARKER = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]{4,}\]|｜DSML｜")
_TAG = re.compile(r"</?[\w:|]*(think|tool_call|TOOLCALL|arg_)[\w:|]*>")


def all_markers():
    text = "".join(real_templates().values())
    found = {match[0] for pattern in (_MARKER, _TAG) for match in pattern.finditer(text)}
    built = ("<think:opensource>", "</think:opensource>", "<mm:think>", "</mm:think>")
    return sorted({each for each in found if "DSML" not in each} | {"｜DSML｜", *built})


QWEN = "Qwen-Qwen3-0.6B"
TOOLS = [{"name": "add", "parameters": record(a=SMALL)}, {"name": "now"}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


def calls_of(answer):
    return [(call.name, call.arguments) for call in answer.tool_calls]


class Speaker:
    """The model follows its text for as long as the answer does, and has no opinion after that."""

    def __init__(self, model, server):
        self.model, self.client = model, server.client
        self._pieces = model.tokenizer.vocabulary.pieces
        model.runner.next_token = self.next_token

    def chunks(self, text, messages=None, **options):
        options = {"messages": messages or user("Hi"), "max_tokens": 400} | options
        shown = {name: options.get(name) for name in ("messages", *PROMPT_OPTIONS)}
        self._prompt_length = len(self.client.tokenize(**shown).token_ids)
        self.text = text
        return list(self.client.generate(**options))

    def ask(self, text, messages=None, **options):
        return Completion.join(self.chunks(text, messages, **options))

    def said(self, ids):
        return b"".join(self._pieces[token] for token in ids[self._prompt_length :])

    def next_token(self, ids):
        said = self.said(ids)
        # A grammar may have put other whitespace than the text has.
        words, text = b"".join(said.split()), self.text.encode()
        if not b"".join(text.split()).startswith(words):
            return END
        space = len(said) - len(said.rstrip())
        followed = re.match(rb"(?:\s*\S){%d}\s{0,%d}" % (len(words), space), text)
        if not (rest := text[followed.end() :]):
            return END
        try:
            return self.model.tokenizer.encode(rest.decode())[0]
        except UnicodeDecodeError:  # The answer is in the middle of a character.
            return self._pieces.index(rest[:1])
