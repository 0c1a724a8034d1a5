"""The tokenizer inside a GGUF file."""

import re

from tokenwire_backends.interface import Vocabulary
from tokenwire_backends.llama_cpp.bindings import Model

# llama.cpp demotes the special tokens that its own chat parsers read, such as gpt-oss's `<|start|>`
# and Gemma 4's `<tool_call|>`, to user-defined ones. A file does not say which those were, but its
# converter takes any other added token of this shape for special.
_MARKER = re.compile(rb"<\|.+>|<.+\|>")


class GgufTokenizer:
    """A tokenizer that adds SentencePiece's leading space only at the start of a text.

    llama.cpp would add it after every special token too, but chat templates are written for
    transformers, which does not.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        pieces = model.pieces()
        markers = {token for token in model.user_defined_ids() if _MARKER.fullmatch(pieces[token])}
        special_ids = model.control_ids() | markers
        self._marker_cuts = _cuts_within(
            [pieces[token].decode(errors="replace") for token in markers]
        )
        roles = {role: model.token_id(role) for role in ("bos", "eos", "pad")}
        # Where a file names no such token, llama.cpp fills in an id that is ordinary text.
        named = {role: token for role, token in roles.items() if token in special_ids}
        self.vocabulary = Vocabulary(
            pieces=pieces,
            special_ids=special_ids,
            bos_id=named.get("bos"),
            adds_bos=model.adds_bos,
            adds_space=model.expects_leading_space,
            named_tokens={
                f"{role}_token": pieces[token].decode(errors="replace")
                for role, token in named.items()
                if token is not None
            },
        )
        self._special_texts = tuple(self.vocabulary.special_tokens())

    def encode(self, text: str) -> list[int]:
        if not text.startswith(self._special_texts):
            text = self._at_start(text)
        return self._model.tokenize(text, parse_special=True)

    def encode_plain(self, text: str, *, after_special: bool) -> list[int]:
        text = text if after_special else self._at_start(text)
        parts = self._marker_cuts.split(text) if self._marker_cuts else [text]
        return [id_ for part in parts for id_ in self._model.tokenize(part, parse_special=False)]

    def _at_start(self, text: str) -> str:
        return f" {text}" if text and self.vocabulary.adds_space else text


def _cuts_within(markers: list[str]) -> re.Pattern[str] | None:
    """Return a pattern that splits each marker, so that llama.cpp cannot find it in plain text.

    The cut comes before its closing punctuation, where a pre-tokenizer ends a word anyway.
    """
    heads = ((marker, marker.rstrip("|>")) for marker in markers)
    cuts = [f"(?<={re.escape(head)})(?={re.escape(each[len(head) :])})" for each, head in heads]
    return re.compile(f"(?=[|>])(?:{'|'.join(cuts)})") if cuts else None
