"""What is known of one call. Logs, metrics and traces all draw on it, and it holds no text."""

import math
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from tokenwire_backends import Job, Sampling
from tokenwire_server.core.tenants import ANONYMOUS, Tenant

_PHASES = ("queue", "prefill", "decode")


@dataclass(slots=True)
class Record:
    """The moments from `admitted` to `last_token` are in seconds since the arrival."""

    route: str  # This is SERVICE/METHOD for gRPC, and "VERB /path" for HTTP.
    timeout: float | None
    headers: Iterable[Any]
    protocol: str
    uses_model: bool = True
    tenant: Tenant = ANONYMOUS
    arrived: float = field(default_factory=time.monotonic)
    request_bytes: int = 0
    request_id: str = field(default_factory=lambda: secrets.token_hex(8))
    chat: bool = False
    task: str = ""  # A call that uses the model without generating names its operation here.
    resumed: bool = False
    sampling: Sampling | None = None  # It is set once the request has proved valid.
    max_tokens: int | None = None
    seed: int | None = None
    admitted: float | None = None
    started: float | None = None
    first_token: float | None = None
    last_token: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0  # Resumed tokens do not count.
    choices: int = 1
    finish_reasons: list[str] = field(default_factory=list)  # They are in order of ending.
    status: str = "OK"
    reason: str = ""
    http_status: int | None = None

    def planned(self, job: Job, choices: int) -> None:
        self.sampling, self.max_tokens, self.choices = job.sampling, job.max_tokens, choices
        # A seed is reported only if sending it back would repeat the answer.
        self.seed = job.sampling.seed if job.repeatable else None
        self.prompt_tokens = len(job.prompt_ids)

    def for_another_prompt(self) -> "Record":
        """Each prompt of a list is reported as a call of its own, with the list's id."""
        record = Record(self.route, self.timeout, self.headers, self.protocol, tenant=self.tenant)
        record.request_id, record.request_bytes = self.request_id, self.request_bytes
        return record

    @property
    def method(self) -> str:
        return self.route.rpartition(" " if self.protocol == "http" else "/")[2]

    @property
    def deadline(self) -> float:
        return math.inf if self.timeout is None else self.arrived + self.timeout

    @property
    def operation(self) -> str:
        """This is the name that OpenTelemetry gives it."""
        return self.task or ("chat" if self.chat else "text_completion")

    @property
    def queue(self) -> float | None:
        return None if self.started is None else self.started - (self.admitted or 0)

    @property
    def seconds_per_token(self) -> float | None:
        """This is the mean time per output token, after the first."""
        decoding = (self.last_token or 0) - (self.first_token or 0)
        later_tokens = self.completion_tokens / self.choices - 1
        return decoding / later_tokens if decoding and later_tokens > 0 else None

    def elapsed(self) -> float:
        return time.monotonic() - self.arrived

    def phases(self) -> Iterator[tuple[str, float, float]]:
        """Yield each phase that has begun, with its start and its end."""
        moments = (self.admitted, self.started, self.first_token, self.last_token)
        for name, (began, ended) in zip(_PHASES, pairwise(moments), strict=True):
            if began is not None:
                yield name, began, self.elapsed() if ended is None else ended
