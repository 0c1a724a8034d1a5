"""The ORCA report in each call's trailers, by which Envoy and gRPC weigh their replicas.

They give a replica the weight `rps / (utilization + eps / rps)`. With all three averaged over the
same span, that comes to its slots divided by the time that a request spends in it.
"""

import math
import struct
import time

TRAILER = "endpoint-load-metrics-bin"

_SPAN_SECONDS = 10
# While requests run, the span covers this many gaps between events. Otherwise a slow request would
# be forgotten before it ends.
_SPAN_GAPS = 10
# Envoy rounds a weight down to an integer, so `deploy/envoy.yaml` divides by this named metric.
_SCALED_NAME, _SCALE = b"scaled_utilization", 0.001

# These are fields 6, 7, 9 and 8 of `xds.data.orca.v3.OrcaLoadReport`: three doubles, and an entry
# of the map of named metrics. The package of its stubs would overwrite files of protobuf and
# OpenTelemetry.
_DOUBLES = struct.Struct("<BdBdBd")
_RPS, _EPS, _UTILIZATION = (number << 3 | 1 for number in (6, 7, 9))
_ENTRY = struct.Struct(f"<B{1 + len(_SCALED_NAME)}pBd")
_NAMED_METRICS, _KEY, _VALUE = 8 << 3 | 2, 1 << 3 | 2, 2 << 3 | 1


class LoadMeter:
    """Exponentially decaying sums, brought up to date whenever they are touched."""

    def __init__(self) -> None:
        self._updated = time.monotonic()
        self._demand = 0.0
        self._seconds = float(_SPAN_SECONDS)
        self._requests = self._errors = self._busy_seconds = 0.0

    def set_demand(self, share_of_slots: float) -> None:
        """The share is above 1 while requests wait."""
        self._advance()
        self._demand = share_of_slots

    def count(self, *, requests: int = 0, errors: int = 0) -> None:
        self._advance()
        self._requests += requests
        self._errors += errors

    def report(self) -> bytes:
        self._advance()
        sums = (self._requests, self._errors, self._busy_seconds)
        rps, eps, utilization = (total / self._seconds for total in sums)
        doubles = _DOUBLES.pack(_RPS, rps, _EPS, eps, _UTILIZATION, utilization)
        entry = _ENTRY.pack(_KEY, _SCALED_NAME, _VALUE, utilization * _SCALE)
        return doubles + bytes((_NAMED_METRICS, len(entry))) + entry

    def _advance(self) -> None:
        now = time.monotonic()
        gap, self._updated = now - self._updated, now
        span = max(_SPAN_SECONDS, gap * _SPAN_GAPS) if self._demand else _SPAN_SECONDS
        kept = math.exp(-gap / span)
        added = span * (1 - kept)
        self._seconds = self._seconds * kept + added
        self._busy_seconds = self._busy_seconds * kept + added * self._demand
        self._requests *= kept
        self._errors *= kept
