"""The tokenizer inside a GGUF file."""

import re

import tokenizers

from tokenwire_backends.interface import Vocabulary
from tokenwire_backends.llama_cpp.bindings import Model

# llama.cpp demotes the special tokens that its own chat parsers read, such as gpt-oss's `<|start|>`
# and Gemma 4's `<tool_call|>`, to user-defined ones. A file does not say which those were, but its
# converter takes any other added token of this shape for special.
_MARKER = re.compile(rb"<\|.+>|<.+\|>")
_BERT_UNKNOWN_ID = 100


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


class LibraryTokenizer(GgufTokenizer):
    """A file's vocabulary, with a text split by the `tokenizers` library as it was in training."""

    def __init__(self, model: Model, tokenizer: tokenizers.Tokenizer) -> None:
        super().__init__(model)
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)


def word_piece(model: Model) -> tokenizers.Tokenizer:
    """Return BERT's tokenizer for a file's vocabulary.

    llama.cpp's own keeps only the first part of a character that it decomposes and drops every
    mark, so Korean loses its vowels, and Indic scripts their vowel signs.
    """
    special_ids, texts = model.control_ids(), [p.decode(errors="replace") for p in model.pieces()]
    # The converter marks the start of a word with a space, where BERT marks the rest with `##`.
    vocabulary = {
        text if token in special_ids else text[1:] if text.startswith(" ") else f"##{text}": token
        for token, text in enumerate(texts)
    }
    unknown = texts[int(model.metadata("tokenizer.ggml.unknown_token_id") or _BERT_UNKNOWN_ID)]
    lowercases, strips_accents = (
        {"true": True, "false": False}.get(model.metadata(f"tokenizer.ggml.normalizer.{key}") or "")
        for key in ("lowercase", "strip_accents")
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token=unknown))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(
        # An older file does not say, but only a cased vocabulary has capitals.
        lowercase="A" not in vocabulary if lowercases is None else lowercases,
        strip_accents=strips_accents,
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens([texts[token] for token in special_ids])
    return tokenizer


def _cuts_within(markers: list[str]) -> re.Pattern[str] | None:
    """Return a pattern that splits each marker, so that llama.cpp cannot find it in plain text.

    The cut comes before its closing punctuation, where a pre-tokenizer ends a word anyway.
    """
    heads = ((marker, marker.rstrip("|>")) for marker in markers)
    cuts = [f"(?<={re.escape(head)})(?={re.escape(each[len(head) :])})" for each, head in heads]
    return re.compile(f"(?=[|>])(?:{'|'.join(cuts)})") if cuts else None
