"""A transformers tokenizer, reached through the `tokenizers` library underneath it."""

import json
import re
import secrets
from collections.abc import Callable
from typing import Any

import tokenizers

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class HubTokenizer:
    def __init__(self, tokenizer: Any, vocab_size: int, bos_id: int | None = None) -> None:
        """Wrap `tokenizer`. `vocab_size` and the fallback `bos_id` are the model's own.

        The tokenizer's may differ from them.
        """
        if not hasattr(tokenizer, "backend_tokenizer"):
            kind = type(tokenizer).__name__
            raise LoadError(f"{kind} is not a fast tokenizer; add a tokenizer.json to the model")
        self._tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        pieces = _pieces(self._tokenizer, added, vocab_size)
        special_ids = frozenset(i for i, t in added.items() if t.special and i < vocab_size)
        if tokenizer.bos_token_id is not None or bos_id not in special_ids:
            bos_id = tokenizer.bos_token_id
        named = tokenizer.special_tokens_map.items()
        self.vocabulary = Vocabulary(
            pieces=pieces,
            special_ids=special_ids,
            bos_id=bos_id,
            adds_bos=self._tokenizer.encode("a").ids[:1] == [bos_id],
            adds_space=any(pieces[token].startswith(b" ") for token in self.encode("a")),
            named_tokens={role: text for role, text in named if isinstance(text, str)},
        )
        self._separator = f"<{secrets.token_hex(16)}>"
        # Copying holds the GIL for a quarter of a second, so it must not wait for a request.
        self._plain = self._plain_copy()

    def encode(self, text: str) -> list[int]:
        return _encode(self._tokenizer, text)

    def encode_plain(self, text: str, *, after_special: bool) -> list[int]:
        if after_special:
            # Some tokenizers add a space at the start of a text but not after an added token.
            return _encode(self._plain, self._separator + text)[1:]
        return _encode(self._plain, text)

    def _plain_copy(self) -> Any:
        """Return a copy of the tokenizer that parses no special tokens.

        The setting cannot be changed per call, and threads share the original.
        """
        plain = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        plain.encode_special_tokens = True
        plain.add_tokens([tokenizers.AddedToken(self._separator, normalized=False)])
        return plain


def _encode(tokenizer: Any, text: str) -> list[int]:
    # Unlike `encode`, the batch call releases the GIL.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _pieces(tokenizer: Any, added: dict[int, Any], vocab_size: int) -> list[bytes]:
    """Return each token's bytes. A model's spare rows, which no token names, get none."""
    to_bytes = _spelling_rule(tokenizer)

    def piece(token: int) -> bytes:
        if token in added and added[token].special:
            return str(added[token].content).encode()
        spelling = tokenizer.id_to_token(token)
        return b"" if spelling is None else to_bytes(spelling, token in added)

    return [piece(token) for token in range(vocab_size)]


def _spelling_rule(tokenizer: Any) -> Callable[[str, bool], bytes]:
    """Return the function that maps a token's spelling to its bytes.

    `decode` cannot do this, since it loses partial characters.
    """
    decoder = tokenizer.decoder
    description = json.loads(decoder.__getstate__()) if decoder else {"type": None}
    kinds = {step["type"] for step in description.get("decoders", [description])}
    alphabet = byte_level_alphabet()

    def byte_level(spelling: str, added: bool) -> bytes:
        if added or not alphabet.keys() >= set(spelling):
            return spelling.encode()
        return bytes(alphabet[character] for character in spelling)

    def in_context(spelling: str, added: bool) -> bytes:
        if "ByteFallback" in kinds and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        # The token is decoded after another one, so that the decoder keeps a leading space.
        text: str = decoder.decode(["a", spelling])[1:] if decoder else spelling
        return text.encode()

    return byte_level if "ByteLevel" in kinds else in_context


def byte_level_alphabet() -> dict[str, int]:
    """Return the byte that each character of byte-level BPE stands for.

    A printable byte is spelled as itself, and the others from U+0100 upward.
    """
    printable = {byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")}
    others = sorted(set(range(256)) - printable)
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + index): byte for index, byte in enumerate(others)
    }
