"""The gRPC channel of a client, and its defaults."""

import json
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from grpc_health.v1.health_pb2_grpc import HealthStub

from tokenwire._errors import TokenwireError, client_closed, translated_errors
from tokenwire._failures import is_unresolved
from tokenwire.v1.embedding_pb2_grpc import EmbeddingServiceStub
from tokenwire.v1.generation_pb2_grpc import GenerationServiceStub

DEFAULT_TARGET = "localhost:50051"
LOOKUP_SECONDS = 1.0  # A name is looked up at most this often.

ChannelOptions: TypeAlias = Sequence[tuple[str, int | str]]

_THIS_MACHINE = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+|unix:.*")
# Another machine's name may stand for several replicas. There is no retry policy, since gRPC cannot
# tell a refusal from a crash that the request has caused.
_FOR_REPLICAS: dict[str, Any] = {"loadBalancingConfig": [{"round_robin": {}}]}


def is_this_machine(target: str) -> bool:
    return bool(_THIS_MACHINE.fullmatch(target))


def channel_options(target: str, overrides: ChannelOptions) -> ChannelOptions:
    local = is_this_machine(target)
    defaults: dict[str, int | str] = {
        "grpc.service_config": json.dumps({} if local else _FOR_REPLICAS),
        # A sidecar is back within seconds; gRPC's own backoff grows to two minutes.
        "grpc.max_reconnect_backoff_ms": 2000,
        # By default gRPC holds on to the addresses of replicas that are gone for 30 seconds.
        "grpc.dns_min_time_between_resolutions_ms": round(LOOKUP_SECONDS * 1000),
        # A machine that loses power closes no connection, so only a ping finds its streams broken.
        "grpc.keepalive_time_ms": 20_000,
        "grpc.http2.ping_timeout_ms": 20_000,
        "grpc.http2.max_pings_without_data": 0,
        # gRPC would send even a call to this machine through `http_proxy`.
        "grpc.enable_http_proxy": int(not local),
    }
    return list((defaults | dict(overrides)).items())


class Stubs:
    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.generation: Any = GenerationServiceStub(channel)
        self.embedding: Any = EmbeddingServiceStub(channel)
        self.health: Any = HealthStub(channel)
        self.opened = time.monotonic()

    def method(self, name: str) -> Any:
        return getattr(self.generation, name, None) or getattr(self.embedding, name)


class Channels:
    """The channel for new calls, and the earlier ones that still carry a call.

    After a failed lookup gRPC waits for up to two minutes, and no option shortens that. A new
    channel looks the name up at once.
    """

    def __init__(self, open_channel: Callable[[], Any]) -> None:
        self.closed = False
        self._open_channel = open_channel
        self._current = Stubs(open_channel())
        self._in_use = weakref.WeakSet([self._current])  # gRPC closes a channel that is dropped.
        self._lock = threading.Lock()

    @contextmanager
    def call(self) -> Iterator[Stubs]:
        """Give the stubs for one try, which fails with `TokenwireError`."""
        if self.closed:
            raise client_closed()
        stubs = self._current
        try:
            with translated_errors():
                yield stubs
        except TokenwireError as error:
            if self.closed:
                raise client_closed() from None
            if is_unresolved(error):
                self._renew()
            raise

    def release(self) -> list[Any]:
        """Refuse further calls, and return the channels to close."""
        with self._lock:
            self.closed = True
            return [stubs.channel for stubs in self._in_use]

    def _renew(self) -> None:
        with self._lock:
            if not self.closed and time.monotonic() - self._current.opened >= LOOKUP_SECONDS:
                self._current = Stubs(self._open_channel())
                self._in_use.add(self._current)
