"""An answer's place in its grammar, and the compiler that gives one."""

import copy
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenwire_backends.errors import JobFailed
from tokenwire_backends.interface import Tokenizer
from tokenwire_server.constraints.compiled import Budget, CompiledGrammar, Position
from tokenwire_server.constraints.guesses import has_bit
from tokenwire_server.constraints.worker import ForkServer
from tokenwire_server.schemas.validator import Violation

CACHED_GRAMMARS = 32
# The verification of a draft waits this long for each further mask, and otherwise stops there.
DRAFT_WAIT_SECONDS = 0.002


class GrammarConstraint:
    """The `Constraint` that a backend gets, which can also validate the finished answer."""

    def __init__(self, grammar: CompiledGrammar, start: Position, vocab_size: int) -> None:
        self.lark = grammar.lark
        self._grammar, self._vocab_size = grammar, vocab_size
        # Copies share these, so they bound all the choices of a request.
        self._budget, self._check_budget = Budget(), Budget()
        self._tokens: list[int] = []
        self._pending: Future[Position] | None = None
        self._arrive(start)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._tokens, twin._ahead, twin._pending = self._tokens.copy(), self._ahead.copy(), None
        return twin

    def prepare(self) -> Future[Position] | None:
        if not (self._ahead or self._pending):
            self._pending = self._grammar.advance(self._position, self._tokens, self._budget)
        return self._pending if self._pending and not self._pending.done() else None

    def is_ready_for_draft(self) -> bool:
        work = self.prepare()
        return not (work and futures.wait([work], DRAFT_WAIT_SECONDS).not_done)

    def forced(self) -> int | None:
        if not self._ahead:
            self.prepare()
            assert self._pending
            self._arrive(self._pending.result())
        token, mask = self._ahead[0]
        return None if mask else token

    def draft(self) -> Iterator[tuple[int, bool]]:
        return ((token, not mask) for token, mask in self._ahead if token is not None)

    def allowed_bits(self) -> bytes:
        if (token := self.forced()) is None:
            return self._ahead[0].mask
        return (1 << token).to_bytes(-(-self._vocab_size // 32) * 4, "little")

    def forbidden(self) -> NDArray[np.bool_]:
        bits = ~np.frombuffer(self.allowed_bits(), np.uint8)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def allows(self, token: int) -> bool:
        if (forced := self.forced()) is not None:
            return token == forced
        return has_bit(self._ahead[0].mask, token)

    def accept(self, token: int) -> None:
        allowed = self.allows(token)
        if not allowed and self.forced() is None:
            raise JobFailed("a token broke the constraint")
        self.extend([token])
        if not allowed:  # It may spell the forced text in another way, which the worker can tell.
            self.forced()

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._pending = None
            self._tokens.append(token)
            if self._ahead and self._ahead.popleft().token != token:
                self._ahead.clear()

    def validate(self, texts: Sequence[tuple[str, str]]) -> Future[Violation | None]:
        """Check JSON texts, each after the name of its schema. Any thread may call this."""
        return self._grammar.validate(texts, self._check_budget)

    def _arrive(self, position: Position) -> None:
        self._position, self._pending = position, None
        self._ahead = deque(position.lookahead)


class ConstraintCompiler:
    """A grammar compiler that threads may share."""

    def __init__(self, tokenizer: Tokenizer, end_ids: frozenset[int]) -> None:
        vocabulary = tokenizer.vocabulary
        eos = vocabulary.special_tokens().get(vocabulary.named_tokens.get("eos_token", ""))
        self._forks = ForkServer(tokenizer, sorted(end_ids, key=lambda id_: (id_ != eos, id_)))
        self._vocab_size = len(vocabulary.pieces)
        self._cache: dict[object, CompiledGrammar] = {}  # The least recently used comes first.
        self._lock = threading.Lock()
        # A cached grammar's thread would keep its worker, and the fork server, for good.
        weakref.finalize(self, _evict_all, self._cache).atexit = False

    def compile(
        self,
        lark: str,
        wait: Callable[[Future[Position]], Position] = Future.result,
        schemas: Mapping[str, str] | None = None,
        partition: str = "",
    ) -> GrammarConstraint:
        """Return a new constraint for a Lark grammar, or raise `ConstraintFailed` with the cause.

        `wait` blocks until the compilation is done, and may cancel it. `schemas` are the JSON
        Schemas, by name, that the constraint can validate against. Only calls with the same
        `partition` share a compilation, since its time would tell that another has sent it.
        """
        schemas = schemas or {}
        key = (partition, lark, *schemas.items())
        with self._lock:
            grammar = self._cache.pop(key, None) or CompiledGrammar(lark, schemas, self._forks)
            self._cache[key] = grammar
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.pop(next(iter(self._cache))).evict()
        return GrammarConstraint(grammar, wait(grammar.start()), self._vocab_size)


def _evict_all(cache: Mapping[object, CompiledGrammar]) -> None:
    for grammar in cache.values():
        grammar.evict()
