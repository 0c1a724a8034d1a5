"""Constrain an answer to a grammar, with llguidance."""

from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from tokenwire_backends.errors import JobFailed
from tokenwire_backends.interface import Tokenizer

# This line can be appended to a grammar. Without it, llguidance computes ahead any text that the
# grammar forces, and on a rule such as `/a+/ "a"` it does so for ever, holding the GIL.
NO_FORCING = '\n%llguidance {"no_forcing": true}\n'

_CACHED_GRAMMARS = 64
# A verbose error quotes the answer so far.
_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance stops computing forced text after this many bytes.
_ENDLESS_BYTES = 10_000


class Constraint:
    """One answer's position in a grammar. One thread may use it at a time."""

    def __init__(self, lark: str, matcher: LLMatcher, end_ids: list[int]) -> None:
        """Wrap `matcher`. The first of `end_ids` ends an answer that can go no further."""
        self.lark = lark
        self._matcher = matcher
        self._end_ids = end_ids

    def copy(self) -> "Constraint":
        return Constraint(self.lark, self._matcher.deep_copy(), self._end_ids)

    def forced(self) -> int | None:
        """Return the next token if the grammar leaves no choice, or else `None`."""
        if self._matcher.is_stopped():
            self._check()
            return self._end_ids[0]
        return next(iter(self._matcher.compute_ff_tokens()), None)

    def forbidden(self) -> NDArray[np.bool_]:
        """Return a mask, indexed by token id, of the tokens that may not come next."""
        allowed = self._matcher.compute_logit_bias()
        self._check()
        forbidden: NDArray[np.bool_] = np.frombuffer(allowed, np.uint8) == 0
        return forbidden

    def allowed_bits(self) -> bytes:
        """Return one bit for each token id, the lowest first."""
        allowed = self._matcher.compute_bitmask()
        self._check()
        return allowed

    def accept(self, token: int) -> None:
        """Advance past `token`, or raise `JobFailed`. A turn may end only on complete text."""
        cuts = token in self._end_ids and not self._matcher.is_accepting()
        if cuts or not self._matcher.consume_token(token):
            raise JobFailed("a token broke the constraint, or the grammar is too complex")

    def _check(self) -> None:
        # After an error llguidance allows the end of the turn, so a truncated answer would look
        # complete.
        if self._matcher.is_error():
            raise JobFailed(f"the constraint cannot be followed: {self._matcher.stop_reason()}")


class ConstraintCompiler:
    """A grammar compiler whose calls block. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, end_ids: frozenset[int]) -> None:
        vocabulary = tokenizer.vocabulary
        eos = vocabulary.special_tokens().get(vocabulary.named_tokens.get("eos_token", ""))
        self._end_ids = sorted(end_ids, key=lambda token: (token != eos, token))
        wrapper = TokenizerWrapper(_Encoder(tokenizer, end_ids))
        self._tokenizer = LLTokenizer(wrapper, eos_token=self._end_ids)
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def compile(self, lark: str) -> Constraint:
        """Return a new constraint for a Lark grammar, or raise `ValueError` with the cause."""
        return self._compiled(lark).copy()

    def _compile(self, lark: str) -> Constraint:
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=_LIMITS)
        if cause := matcher.get_error() or next(iter(matcher.get_grammar_warnings()), ""):
            raise ValueError(cause)
        # Some errors show only when the first mask is computed, and each copy reuses that work.
        if not lark.endswith(NO_FORCING) and len(matcher.compute_ff_bytes()) >= _ENDLESS_BYTES:
            raise ValueError(f"it can never end, or starts with {_ENDLESS_BYTES} fixed bytes")
        matcher.compute_bitmask()
        if cause := matcher.get_error():
            raise ValueError("no text satisfies it" if "NoExtension" in cause else cause)
        return Constraint(lark, matcher, self._end_ids)


class _Encoder:
    """A tokenizer as llguidance wants it, to spell out forced text as the model would."""

    def __init__(self, tokenizer: Tokenizer, end_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens = list(tokenizer.vocabulary.pieces)
        self.eos_token_id, self.bos_token_id = min(end_ids), None
        self._special = tokenizer.vocabulary.special_ids | end_ids
        self.special_token_ids = sorted(self._special)
        plain = (item for item in enumerate(self.tokens) if item[0] not in self._special)
        self._of_byte = {piece[0]: token for token, piece in plain if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        ids = self._tokenizer.encode_plain(text.decode(errors="replace"), after_special=True)
        if self._special.isdisjoint(ids) and b"".join(self.tokens[id_] for id_ in ids) == text:
            return ids
        # The tokenizer has normalised the text, and the constraint wants it as it is.
        return [self._of_byte[byte] for byte in text if byte in self._of_byte]
