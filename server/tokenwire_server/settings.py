"""The server's settings. Each field is a flag, a `TOKENWIRE_*` variable and a row in the manual."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, Self

from tokenwire_backends import LoadOptions
from tokenwire_backends.loading.sources import public_name
from tokenwire_backends.options import COUNT, option
from tokenwire_server.core.errors import StartupError


def _seconds(default: float | None, help: str, least: float) -> Any:
    return option(default, help, "SECONDS", within=(float(least), 86_400.0))


@dataclass(frozen=True, kw_only=True)
class Settings(LoadOptions):
    """The server's own settings, beside the engine's options that it inherits."""

    backend: str = option(
        "auto",
        "The engine: transformers, llama-cpp, vllm, exllamav2, chatglm, python or a plug-in. auto "
        "is transformers, or llama-cpp for a GGUF file that needs it.",
        "NAME",
    )
    listen: tuple[str, ...] = option(("127.0.0.1:50051",), "HOST:PORT or unix:PATH.", "ADDRESS")
    http_listen: tuple[str, ...] = option(
        (), "HOST:PORT or unix:PATH for the OpenAI and Anthropic APIs.", "ADDRESS"
    )
    served_name: str | None = option(None, "The name that callers see, if not the model's.", "NAME")
    chat_template: str | None = option(
        None,
        "A Jinja file or a built-in template, in place of the model's own.",
        "FILE|NAME",
        pools=False,
    )
    tool_format: str = option(
        "auto", "How the model writes tool calls: auto, none or a format.", "NAME", pools=False
    )
    reasoning_format: str = option(
        "auto", "How the model marks its thinking: auto, none or a format.", "NAME", pools=False
    )

    default: tuple[str, ...] = option(
        (),
        "A default for a sampling, stopping or output field. The value is JSON.",
        "KEY=VALUE",
        pools=False,
    )
    stop: tuple[str, ...] = option(
        (), "A stop sequence that is added to every request.", "TEXT", pools=False
    )
    max_tokens: int | None = option(
        None, "A cap on the tokens of an answer.", "N", within=COUNT, pools=False
    )
    no_auto_seed: bool = option(
        False, "Report no seed for a request that has none, which lets vLLM use its fused sampler."
    )
    no_resume: bool = option(False, "Neither offer a resume token nor take one.")
    extension: tuple[str, ...] = option((), "Hooks on input and output.", "MODULE:OBJECT")
    max_queue: int | None = option(
        None,
        "How many requests may wait. The default is 4 for each that may run, and at least 64. "
        "For embeddings and reranking, each place holds 256 tokens.",
        "N",
        within=(0, 2**16),
    )

    drain_delay: float = _seconds(0, "How long new calls are still accepted after SIGTERM.", 0)
    drain_seconds: float = _seconds(25, "How long running calls may take after --drain-delay.", 0)
    stall_seconds: float = _seconds(
        300, "How long a caller may take to send its request, or leave its stream unread.", 1
    )
    connection_seconds: float | None = _seconds(None, "The age at which connections renew.", 1)
    watchdog_seconds: float = _seconds(120, "How long one step of the engine may take.", 1)

    tls_cert: str | None = option(None, "A PEM certificate chain, for TLS on each port.", "FILE")
    tls_key: str | None = option(None, "The PEM key of --tls-cert.", "FILE")
    tls_client_ca: str | None = option(None, "PEM authorities for clients' certificates.", "FILE")
    token_file: str | None = option(
        None, "The bearer tokens that may call, one a line. Each is a tenant.", "FILE"
    )
    tenants: str | None = option(None, "A TOML file of tenants, their tokens and limits.", "FILE")
    tenant_header: str | None = option(
        None, "The header in which a mesh names the caller that it has authenticated.", "NAME"
    )
    allow_anonymous: bool = option(
        False, "Serve beyond loopback without telling callers apart. They all share one cache."
    )
    cors_origin: tuple[str, ...] = option(
        (), "An origin whose web pages may call --http-listen, or * for any.", "ORIGIN"
    )
    socket_mode: str = option("660", "The file mode of each Unix socket.", "OCTAL")

    metrics_listen: str | None = option(None, "Where to serve Prometheus metrics.", "HOST:PORT")
    log_format: str = option("text", "How the log is written.", choices=("text", "json"))

    @classmethod
    def from_flags(
        cls,
        engine_args: Iterable[str] = (),
        adapters: Iterable[str] = (),
        max_memory: Iterable[str] = (),
        **values: Any,
    ) -> Self:
        """Make the mappings from their repeated flags."""
        pairs = list(_split_pairs("--adapter", adapters, "NAME=PATH"))
        if len(dict(pairs)) < len(pairs):
            raise StartupError("two of --adapter have the same name; rename one")
        return cls(
            engine_args=parse_pairs("--engine-arg", engine_args),
            adapters={name: os.path.expanduser(path) for name, path in pairs},
            max_memory=dict(size.rpartition("=")[::2] for size in max_memory),
            **values,
        )

    @property
    def model_name(self) -> str:
        return self.served_name or public_name(self.model)

    def queue_length(self, slots: int) -> int:
        """Return how many requests may wait. Only a loaded engine knows its number of slots."""
        return max(4 * slots, 64) if self.max_queue is None else self.max_queue

    def load_options(self) -> LoadOptions:
        return LoadOptions(**{each.name: getattr(self, each.name) for each in fields(LoadOptions)})


def parse_pairs(flag: str, pairs: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings. A value is JSON if it reads as JSON, and text otherwise."""
    parsed = {}
    for key, value in _split_pairs(flag, pairs, "KEY=VALUE"):
        try:
            parsed[key] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            parsed[key] = value
    return parsed


def _split_pairs(flag: str, pairs: Iterable[str], form: str) -> Iterator[tuple[str, str]]:
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise StartupError(f"{flag} {pair}: expected {form}")
        yield key.strip(), value
