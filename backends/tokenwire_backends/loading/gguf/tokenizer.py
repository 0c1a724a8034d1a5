"""A GGUF file's tokenizer, which gives llama.cpp's ids so that a stream can change engines."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from tokenwire_backends.loading import host
from tokenwire_backends.loading.gguf.file import GgufFile, Strings
from tokenwire_backends.loading.gguf.merger import SPACE, Merger
from tokenwire_backends.loading.gguf.merges import Merges, find_merges
from tokenwire_backends.loading.gguf.roles import Roles, TokenType
from tokenwire_backends.loading.gguf.vocabulary import GgufTokenizer, end_ids
from tokenwire_backends.loading.gguf.words import GEMMA_4, PRE_TOKENIZERS, SENTENCEPIECE, WordRules
from tokenwire_backends.loading.tokenizer import byte_level_alphabet

_NEWLINES = re.compile(r"(\n+)")
_HEAD_LENGTH = 3

# A text is cut into the ids of the tokens that were found in it, and the text between them.
_Part = str | int


def obstacle(file: GgufFile) -> str:
    """Return why `FileTokenizer` cannot read a file, as a clause, or "" if it can."""

    def value(key: str) -> object:
        return file.metadata.get(f"tokenizer.ggml.{key}")

    if not isinstance(tokens := value("tokens"), Strings):
        return "it has no vocabulary"
    if (kind := value("model")) not in ("llama", "gpt2", "gemma4"):
        return f"its kind of tokenizer, {kind}, is not known"
    if not _word_rules(file):
        return f"its pre-tokenizer {value('pre')} is not known"
    if kind != "llama" and value("metaspace.prepend_scheme") not in (None, "never"):
        return "its tokenizer puts a space before a text"
    if kind != "llama" and not isinstance(value("merges"), Strings):
        return "its tokenizer has no merges"
    for key in ("scores", "token_type") if kind == "llama" else ("token_type",):
        array = value(key)
        is_whole = isinstance(array, np.ndarray) and len(array) >= len(tokens)
        if not is_whole and (array is not None or key == "scores"):
            return f"its tokenizer.ggml.{key} does not cover its tokens"
    return ""


def build(file: GgufFile) -> bytes:
    """Return what takes `FileTokenizer` longest to work out, for a cache on this machine."""
    rules = _word_rules(file)
    assert rules
    return find_merges(file, _texts(file), rules).to_bytes()


class FileTokenizer(GgufTokenizer):
    def __init__(self, file: GgufFile, built: bytes | None = None) -> None:
        """`file` must have no `obstacle`. `built` is what `build` gave for it."""
        tokens = _FileTokens(file, Merges.from_bytes(built or build(file)))
        super().__init__(tokens)
        self.end_ids = end_ids(tokens, tokens.roles.ends)
        host.return_freed_memory()


class _FileTokens:
    """The `Tokens` of a file, as llama.cpp would load them."""

    def __init__(self, file: GgufFile, merges: Merges) -> None:
        metadata, rules = file.metadata, _word_rules(file)
        assert rules
        texts = _texts(file)
        ids = dict(zip(texts, range(len(texts)), strict=True))
        self.roles = roles = Roles(file, ids, len(texts))
        self._pieces = _pieces(texts, roles, byte_level=rules.byte_level)
        self.adds_bos = rules is GEMMA_4 or bool(
            metadata.get("tokenizer.ggml.add_bos_token", rules.adds_bos)
        )
        self.expects_leading_space = rules is SENTENCEPIECE and bool(
            metadata.get("tokenizer.ggml.add_space_prefix", True)
        )

        special = {texts[token]: token for token in sorted(roles.control | roles.user_defined)}
        plain = {text: token for text, token in special.items() if token not in roles.control}
        strips = bool(re.search("phi-?3", str(metadata.get("general.name")).lower()))
        self._special, self._plain = _Finder(special, strips=strips), _Finder(plain, strips=strips)
        runs = filter(_NEWLINES.fullmatch, texts) if rules is GEMMA_4 else ()
        self._newline_runs = {text: ids[text] for text in runs}
        self._merger = Merger(texts, ids, merges, rules)

    def pieces(self) -> list[bytes]:
        return self._pieces

    def control_ids(self) -> frozenset[int]:
        return frozenset(self.roles.control)

    def user_defined_ids(self) -> frozenset[int]:
        return frozenset(self.roles.user_defined)

    def token_id(self, role: str) -> int | None:
        return self.roles.ids.get(role)

    def tokenize(self, text: str, *, parse_special: bool) -> list[int]:
        parts = (self._special if parse_special else self._plain).split(text)
        if self._newline_runs:
            parts = list(chain.from_iterable(map(self._split_lines, parts)))
        merged = iter(self._merger.encode([part for part in parts if isinstance(part, str)]))
        return list(chain.from_iterable(next(merged) if isinstance(p, str) else [p] for p in parts))

    def _split_lines(self, part: _Part) -> Iterable[_Part]:
        if isinstance(part, int):
            return [part]
        return (self._newline_runs.get(each, each) for each in _NEWLINES.split(part) if each)


class _Finder:
    """This finds tokens in a text, the longest first wherever it lies.

    The library would take the leftmost first, and needs a copy of itself for each set of tokens.
    """

    def __init__(self, ids: Mapping[str, int], *, strips: bool) -> None:
        """With `strips`, most tokens swallow the white space after them, as Phi-3's do."""
        self._ids = ids
        self._stripping = ids.keys() - {"<unk>", "<s>", "<|endoftext|>"} if strips else set()
        # A vocabulary may reserve thousands of tokens, which one search for their head rules out.
        self._by_head: dict[str, list[str]] = defaultdict(list)
        for spelling in ids:
            self._by_head[spelling[:_HEAD_LENGTH]].append(spelling)

    def split(self, text: str) -> list[_Part]:
        likely = (group for head, group in self._by_head.items() if head in text)
        present = [spelling for group in likely for spelling in group if spelling in text]
        parts: list[_Part] = [text]
        for spelling in sorted(present, key=lambda each: -len(each.encode())):
            parts = list(self._cut(parts, spelling))
        return parts

    def _cut(self, parts: list[_Part], spelling: str) -> Iterator[_Part]:
        spaces = r"\s*" if spelling in self._stripping else ""
        pattern = re.compile(re.escape(spelling) + spaces, re.ASCII)
        for part in parts:
            if isinstance(part, int) or spelling not in part:
                yield part
                continue
            for index, between in enumerate(pattern.split(part)):
                if index:
                    yield self._ids[spelling]
                if between:
                    yield between


def _word_rules(file: GgufFile) -> WordRules | None:
    name = str(file.metadata.get("tokenizer.ggml.pre") or "default")
    by_kind = {"llama": SENTENCEPIECE, "gemma4": GEMMA_4}
    return by_kind.get(file.metadata["tokenizer.ggml.model"], PRE_TOKENIZERS.get(name))


def _texts(file: GgufFile) -> list[str]:
    texts = file.metadata["tokenizer.ggml.tokens"].texts()
    return [text or f"[EMPTY_{token}]" for token, text in enumerate(texts)]


def _pieces(texts: Sequence[str], roles: Roles, *, byte_level: bool) -> list[bytes]:
    """Return each token's bytes. An unused token has none."""
    alphabet = {ord(character): byte for character, byte in byte_level_alphabet().items()}

    def from_alphabet(text: str) -> bytes:
        try:
            return codecs.charmap_encode(text, "strict", alphabet)[0]
        except UnicodeEncodeError:
            # This is what llama.cpp gives for a character that stands for no byte.
            return b"".join(
                from_alphabet(each)
                if ord(each) in alphabet
                else f"[UNK_BYTE_0x{each.encode().hex()}{text}]".encode()
                for each in text
            )

    if byte_level:
        pieces = list(map(from_alphabet, texts))
    else:
        pieces = [text.replace(SPACE, " ").encode() for text in texts]
    for token in np.flatnonzero(roles.types != TokenType.NORMAL).tolist():
        pieces[token] = b""
    for token in np.flatnonzero(roles.types == TokenType.BYTE).tolist():
        pieces[token] = bytes.fromhex(texts[token][3:5])
    for token in roles.control | roles.user_defined:
        pieces[token] = texts[token].encode()
    return pieces
