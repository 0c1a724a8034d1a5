"""The ORCA report in each call's trailers, by which Envoy and gRPC weigh their replicas.

They give a replica the weight `rps / (utilization + eps / rps)`. With all three averaged over the
same span, that comes to its slots divided by the time that a request spends in it.
"""

import math
import struct
import time

TRAILER = "endpoint-load-metrics-bin"

_SPAN_SECONDS = 10
# These are fields 6, 7 and 9 of `xds.data.orca.v3.OrcaLoadReport`, each a tag and a double. The
# package of its stubs would overwrite files of protobuf and OpenTelemetry.
_REPORT = struct.Struct("<BdBdBd")
_RPS, _EPS, _UTILIZATION = (number << 3 | 1 for number in (6, 7, 9))


class LoadMeter:
    """Exponential moving averages, brought up to date whenever they are touched."""

    def __init__(self) -> None:
        self._updated = time.monotonic()
        self._demand = 0.0
        self._requests = self._errors = self._utilization = 0.0

    def set_demand(self, share_of_slots: float) -> None:
        """The share is above 1 while requests wait."""
        self._advance()
        self._demand = share_of_slots

    def count(self, *, requests: int = 0, errors: int = 0) -> None:
        self._advance()
        self._requests += requests / _SPAN_SECONDS
        self._errors += errors / _SPAN_SECONDS

    def report(self) -> bytes:
        self._advance()
        values = (_RPS, self._requests, _EPS, self._errors, _UTILIZATION, self._utilization)
        return _REPORT.pack(*values)

    def _advance(self) -> None:
        now = time.monotonic()
        kept = math.exp((self._updated - now) / _SPAN_SECONDS)
        self._updated = now
        self._requests *= kept
        self._errors *= kept
        self._utilization = self._utilization * kept + self._demand * (1 - kept)
