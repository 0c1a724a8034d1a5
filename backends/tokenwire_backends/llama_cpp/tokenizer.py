"""The tokenizers of pooling models, where llama.cpp's own would differ from that of training."""

import tokenizers

from tokenwire_backends.llama_cpp.bindings import Model
from tokenwire_backends.loading.gguf.vocabulary import GgufTokenizer

_BERT_UNKNOWN_ID = 100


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
