"""The channel defaults of both clients."""

import re
from collections.abc import Sequence
from typing import TypeAlias

DEFAULT_TARGET = "localhost:50051"

ChannelOptions: TypeAlias = Sequence[tuple[str, int | str]]

_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+")


def channel_options(target: str, overrides: ChannelOptions) -> ChannelOptions:
    defaults: dict[str, int | str] = {
        # A sidecar is back within seconds; gRPC's own backoff grows to two minutes.
        "grpc.max_reconnect_backoff_ms": 2000,
        # gRPC would send even a call to this machine through `http_proxy`.
        "grpc.enable_http_proxy": int(not _LOOPBACK.fullmatch(target)),
    }
    return list((defaults | dict(overrides)).items())
