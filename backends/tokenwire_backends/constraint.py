"""What a backend knows of a job's constraint: which tokens may come next."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

# This line can be appended to a grammar. Without it, llguidance computes ahead any text that the
# grammar forces, and on a rule such as `/a+/ "a"` it does so for ever.
NO_FORCING = '\n%llguidance {"no_forcing": true}\n'


class Constraint(Protocol):
    """One answer's position in a grammar. One thread may use it at a time.

    Another process computes what may come next. `forced`, `allowed_bits`, `forbidden`, `allows`
    and `accept` wait for that, and raise `JobFailed` if it fails. They never wait once `prepare`
    has no more to do.
    """

    lark: str  # This is the grammar, for an engine that computes its own masks.

    def copy(self) -> Self: ...

    def prepare(self) -> Future[Any] | None:
        """Start to compute what may come next, and return that work unless it is done."""

    def is_ready_for_draft(self) -> bool:
        """Wait a moment for the next mask, and tell whether it has come."""

    def forced(self) -> int | None:
        """Return the next token if the grammar leaves no choice, or else `None`."""

    def draft(self) -> Iterator[tuple[int, bool]]:
        """Yield the likely next tokens, whose masks are ready, and whether each is forced."""

    def allowed_bits(self) -> bytes:
        """Return one bit for each token id, the lowest first."""

    def forbidden(self) -> NDArray[np.bool_]:
        """Return a mask, indexed by token id, of the tokens that may not come next."""

    def allows(self, token: int) -> bool: ...

    def accept(self, token: int) -> None:
        """Advance past `token`, or raise `JobFailed`. A turn may end only on complete text."""

    def extend(self, tokens: Iterable[int]) -> None:
        """Advance without waiting. A token that breaks the grammar fails what is asked next."""
