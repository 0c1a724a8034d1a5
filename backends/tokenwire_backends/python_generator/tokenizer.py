"""The best `Tokenizer` that can be made of whatever a loader returned."""

import copy
from collections.abc import Iterable
from typing import Any

from tokenwire_backends.capabilities import Capability
from tokenwire_backends.interface import Tokenizer, Vocabulary

_BYTES_PER_TOKEN = 4


def estimated_tokens(utf8_bytes: int) -> int:
    return -(-utf8_bytes // _BYTES_PER_TOKEN)


class LengthOnlyTokenizer:
    """A tokenizer that only measures a text: its ids are all 0.

    Without a real `tokenizer`, it estimates the length.
    """

    def __init__(self, tokenizer: Any = None, special_texts: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        pieces = [b"", *(text.encode() for text in special_texts)]
        self.vocabulary = Vocabulary(
            pieces=pieces,
            special_ids=frozenset(range(1, len(pieces))),
            bos_id=None,
            adds_bos=False,
            adds_space=False,
            named_tokens=dict(getattr(tokenizer, "special_tokens_map", {})),
        )
        # Whatever it adds to every text, such as a BOS, is no part of an answer.
        self._added = len(tokenizer.encode("")) if tokenizer is not None else 0

    def encode(self, text: str) -> list[int]:
        return [0] * self._length(text)

    def encode_plain(self, text: str, *, after_special: bool) -> list[int]:
        return [0] * (self._length(text) - self._added) if text else []

    def _length(self, text: str) -> int:
        if self._tokenizer is None:
            return max(1, estimated_tokens(len(text.encode())))
        return max(1, len(self._tokenizer.encode(text)))


class LlamaTokenizer:
    """It measures a text with a `llama_cpp.Llama`. Its ids are all 0."""

    def __init__(self, llama: Any) -> None:
        self._llama = llama
        hidden = (token for token in range(llama.n_vocab()) if not llama.detokenize([token]))
        pieces = [b"", *filter(None, (llama.detokenize([t], special=True) for t in hidden))]
        ends = {"bos_token": llama.token_bos(), "eos_token": llama.token_eos()}
        named = {k: llama.detokenize([t], special=True).decode() for k, t in ends.items() if t >= 0}
        self.vocabulary = Vocabulary(
            pieces=pieces,
            special_ids=frozenset(range(1, len(pieces))),
            bos_id=None,
            adds_bos=bool(llama.tokenize(b"")),
            adds_space=False,
            named_tokens=named,
        )

    def encode(self, text: str) -> list[int]:
        if self.vocabulary.adds_bos:
            text = text.removeprefix(self.vocabulary.named_tokens.get("bos_token", ""))
        return [0] * max(1, len(self._llama.tokenize(text.encode(), special=True)))

    def encode_plain(self, text: str, *, after_special: bool) -> list[int]:
        """A line break goes first, since SentencePiece would count a space of its own."""
        whole, start = (len(self._llama.tokenize(f"\n{each}".encode())) for each in (text, ""))
        return [0] * max(whole - start, bool(text))


def is_llama(candidate: Any) -> bool:
    return all(
        hasattr(candidate, name) for name in ("n_vocab", "tokenize", "token_bos", "metadata")
    )


def adapt_tokenizer(tokenizer: Any, model: Any) -> tuple[Tokenizer, set[str]]:
    """Return the best `Tokenizer` for a loader's tokenizer, and the capabilities it gives."""
    if hasattr(tokenizer, "backend_tokenizer"):
        from tokenwire_backends.loading.tokenizer import HubTokenizer

        # It is copied, since a call like `tokenizer(text, truncation=True)` leaves truncation on.
        adapted = HubTokenizer(copy.deepcopy(tokenizer), len(tokenizer))
        return adapted, {Capability.TOKEN_COUNTS, Capability.TOKENIZE}
    if llama := next(filter(is_llama, (tokenizer, model)), None):
        return LlamaTokenizer(llama), {Capability.TOKEN_COUNTS}
    if hasattr(tokenizer, "encode"):
        special_texts = getattr(tokenizer, "all_special_tokens", ())
        return LengthOnlyTokenizer(tokenizer, special_texts), {Capability.TOKEN_COUNTS}
    return LengthOnlyTokenizer(), set()
