"""What is known of one call. Logs, metrics and traces all draw on it, and it holds no text."""

import math
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

from tokenwire_backends import Sampling

_PHASES = ("queue", "prefill", "decode")


@dataclass(slots=True)
class Record:
    """The moments from `admitted` to `last_token` are in seconds since the arrival."""

    method: str
    headers: Iterable[Any]
    arrived: float
    deadline: float
    request_id: str = field(default_factory=lambda: secrets.token_hex(8))
    chat: bool = False
    resumed: bool = False
    sampling: Sampling | None = None  # Once the request has proved valid.
    max_tokens: int | None = None
    seed: int | None = None
    admitted: float | None = None
    started: float | None = None
    first_token: float | None = None
    last_token: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0  # Those generated here.
    choices: int = 1
    finish_reasons: list[str] = field(default_factory=list)  # In the order of their ending.
    status: str = "OK"
    reason: str = ""

    @classmethod
    def begin(cls, method: str, timeout: float | None, headers: Iterable[Any] | None) -> Self:
        now = time.monotonic()
        return cls(method, headers or (), now, math.inf if timeout is None else now + timeout)

    @property
    def generates(self) -> bool:
        return self.method in ("Generate", "Complete")

    @property
    def operation(self) -> str:
        """As OpenTelemetry names it."""
        return "chat" if self.chat else "text_completion"

    @property
    def queue(self) -> float | None:
        return None if self.started is None else self.started - (self.admitted or 0)

    @property
    def seconds_per_token(self) -> float | None:
        """After the first."""
        decoding = (self.last_token or 0) - (self.first_token or 0)
        later_tokens = self.completion_tokens / self.choices - 1
        return decoding / later_tokens if decoding and later_tokens > 0 else None

    def elapsed(self) -> float:
        return time.monotonic() - self.arrived

    def phases(self) -> Iterator[tuple[str, float, float]]:
        """Each that has begun, with its start and its end."""
        moments = (self.admitted, self.started, self.first_token, self.last_token)
        for name, (began, ended) in zip(_PHASES, pairwise(moments), strict=True):
            if began is not None:
                yield name, began, self.elapsed() if ended is None else ended
