"""Make a `Tokenizer` of the tokens in a GGUF file, whether llama.cpp has read them or we have."""

import re
from typing import Protocol

from tokenwire_backends.interface import Vocabulary

# llama.cpp demotes the special tokens that its own chat parsers read, such as gpt-oss's `<|start|>`
# and Gemma 4's `<tool_call|>`, to user-defined ones. A file does not say which those were, but its
# converter takes any other added token of this shape for special.
_MARKER = re.compile(rb"<\|.+>|<.+\|>")


class Tokens(Protocol):
    """A file's tokens, as llama.cpp sees them."""

    @property
    def adds_bos(self) -> bool: ...

    @property
    def expects_leading_space(self) -> bool: ...

    def pieces(self) -> list[bytes]: ...

    def control_ids(self) -> frozenset[int]: ...

    def user_defined_ids(self) -> frozenset[int]:
        """Return the tokens that are found in any text, even without `parse_special`."""

    def token_id(self, role: str) -> int | None:
        """Return the id of the token with a role such as `bos`, `eos` or `pad`, if any."""

    def tokenize(self, text: str, *, parse_special: bool) -> list[int]: ...


class GgufTokenizer:
    """A tokenizer that adds SentencePiece's leading space only at the start of a text.

    llama.cpp would add it after every special token too, but chat templates are written for
    transformers, which does not.
    """

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        pieces = tokens.pieces()
        markers = {token for token in tokens.user_defined_ids() if _MARKER.fullmatch(pieces[token])}
        special_ids = tokens.control_ids() | markers
        self._marker_cuts = _cuts_within(
            [pieces[token].decode(errors="replace") for token in markers]
        )
        roles = {role: tokens.token_id(role) for role in ("bos", "eos", "pad")}
        # Where a file names no such token, llama.cpp fills in an id that is ordinary text.
        named = {role: token for role, token in roles.items() if token in special_ids}
        self.vocabulary = Vocabulary(
            pieces=pieces,
            special_ids=special_ids,
            bos_id=named.get("bos"),
            adds_bos=tokens.adds_bos,
            adds_space=tokens.expects_leading_space,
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
        return self._tokens.tokenize(text, parse_special=True)

    def encode_plain(self, text: str, *, after_special: bool) -> list[int]:
        text = text if after_special else self._at_start(text)
        parts = self._marker_cuts.split(text) if self._marker_cuts else [text]
        return [id_ for part in parts for id_ in self._tokens.tokenize(part, parse_special=False)]

    def _at_start(self, text: str) -> str:
        return f" {text}" if text and self.vocabulary.adds_space else text


def end_ids(tokens: Tokens, ends: frozenset[int]) -> frozenset[int]:
    """Return `ends` without the markers of code infilling, which llama.cpp counts among them."""
    return ends - {tokens.token_id(f"fim_{role}") for role in ("pad", "rep", "sep")}


def _cuts_within(markers: list[str]) -> re.Pattern[str] | None:
    """Return a pattern that splits each marker, so that llama.cpp cannot find it in plain text.

    The cut comes before its closing punctuation, where a pre-tokenizer ends a word anyway.
    """
    heads = ((marker, marker.rstrip("|>")) for marker in markers)
    cuts = [f"(?<={re.escape(head)})(?={re.escape(each[len(head) :])})" for each, head in heads]
    return re.compile(f"(?=[|>])(?:{'|'.join(cuts)})") if cuts else None
