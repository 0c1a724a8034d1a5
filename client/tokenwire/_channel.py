"""The channel defaults of both clients."""

import json
import re
from collections.abc import Sequence
from typing import TypeAlias

DEFAULT_TARGET = "localhost:50051"

ChannelOptions: TypeAlias = Sequence[tuple[str, int | str]]

_THIS_MACHINE = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+|unix:.*")
# Another machine's name may stand for several replicas. A call that has had no answer yet is safe
# to send again, and the next replica may take it. A server that is exiting cancels such calls.
_FOR_REPLICAS = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "methodConfig": [
        {
            "name": [{"service": "tokenwire.v1.GenerationService"}],
            "retryPolicy": {
                "maxAttempts": 3,
                "initialBackoff": "0.05s",
                "maxBackoff": "0.2s",
                "backoffMultiplier": 2,
                "retryableStatusCodes": ["UNAVAILABLE", "CANCELLED"],
            },
        }
    ],
}


def is_this_machine(target: str) -> bool:
    return bool(_THIS_MACHINE.fullmatch(target))


def channel_options(target: str, overrides: ChannelOptions) -> ChannelOptions:
    local = is_this_machine(target)
    defaults: dict[str, int | str] = {
        "grpc.service_config": json.dumps({} if local else _FOR_REPLICAS),
        # A sidecar is back within seconds; gRPC's own backoff grows to two minutes.
        "grpc.max_reconnect_backoff_ms": 2000,
        # A machine that loses power closes no connection, so only a ping finds its streams broken.
        "grpc.keepalive_time_ms": 20_000,
        "grpc.http2.ping_timeout_ms": 20_000,
        "grpc.http2.max_pings_without_data": 0,
        # gRPC would send even a call to this machine through `http_proxy`.
        "grpc.enable_http_proxy": int(not local),
    }
    return list((defaults | dict(overrides)).items())
