"""Every setting of the server, defined once. Each is a flag and a `TOKENWIRE_*` variable."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import click

from tokenwire_backends import LoadOptions
from tokenwire_backends.loading.sources import public_name
from tokenwire_server.errors import StartupError
from tokenwire_server.stream.formats import REASONING_FORMATS, TOOL_FORMATS

_COUNT = click.IntRange(1, 2**31 - 1)
_LEAST_DEFAULT_QUEUE, _DEFAULT_QUEUE_PER_SLOT = 64, 4


class _Seconds(click.FloatRange):
    def __init__(self, least: float) -> None:
        super().__init__(least, 86_400)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(seconds := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number of seconds", param, ctx)
        return seconds


def _setting(default: Any, help: str, metavar: str | None = None, kind: Any = str) -> Any:
    return field(default=default, metadata={"help": help, "metavar": metavar, "type": kind})


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    backend: str = _setting(
        "auto",
        "transformers, llama-cpp, vllm, exllamav2, chatglm or python. auto is llama-cpp for a GGUF "
        "file and transformers for the rest.",
        "NAME",
    )
    listen: tuple[str, ...] = _setting(
        ("127.0.0.1:50051",), "HOST:PORT or unix:PATH. Repeatable.", "ADDRESS"
    )
    served_name: str | None = _setting(None, "The name that callers see.", "NAME")
    revision: str | None = _setting(None, "A branch, tag or commit of a hub model.", "REF")
    chat_template: str | None = _setting(
        None, "A Jinja file or a built-in name, instead of the model's own template.", "FILE|NAME"
    )
    tool_format: str = _setting(
        "auto",
        "How the model writes tool calls.",
        None,
        click.Choice(["auto", "none", *TOOL_FORMATS]),
    )
    reasoning_format: str = _setting(
        "auto",
        "How it marks its thinking.",
        None,
        click.Choice(["auto", "none", *REASONING_FORMATS]),
    )

    default: tuple[str, ...] = _setting(
        (), "A default for a sampling, stopping or output field. Repeatable.", "KEY=VALUE"
    )
    stop: tuple[str, ...] = _setting((), "A stop sequence for every request. Repeatable.", "TEXT")
    max_tokens: int | None = _setting(None, "A cap on the tokens of an answer.", "N", _COUNT)
    no_auto_seed: bool = _setting(
        False,
        "Report no seed for a request that has none, which lets vLLM use its fused sampler.",
        None,
        bool,
    )

    context_length: int | None = _setting(
        None, "The most tokens in one request, prompt and answer.", "N", click.IntRange(4, 2**30)
    )
    cache_tokens: int | None = _setting(
        None, "The size of the KV cache that all requests share.", "N", click.IntRange(4, 2**30)
    )
    max_concurrent: int | None = _setting(
        None,
        "How many requests run at once. Unset: 16 on a CPU, more on a GPU, vLLM's own choice on "
        "vLLM, and 1 for a yield loop.",
        "N",
        _COUNT,
    )
    max_queue: int | None = _setting(
        None,
        "How many requests may wait. The next is refused. Unset: 4 for each that may run, and at "
        "least 64.",
        "N",
        click.IntRange(0, 2**16),
    )
    no_prefix_cache: bool = _setting(False, "Compute every prompt afresh.", None, bool)
    no_speculation: bool = _setting(False, "Turn speculative decoding off.", None, bool)
    threads: int | None = _setting(None, "Compute threads.", "N", click.IntRange(1, 512))
    device: str | None = _setting(
        None, "cpu, cuda, cuda:N or mps. Unset: a GPU if there is one.", "NAME"
    )
    dtype: str | None = _setting(None, "float32, float16, bfloat16 or auto.", "NAME")
    quantize: str | None = _setting(
        None, "Quantize the weights as they load, on a CPU.", None, click.Choice(["int8"])
    )
    compile_cache: str | None = _setting(
        None, "Where compiled code is kept. Unset: ~/.cache/tokenwire/compiled.", "PATH"
    )
    gpu_layers: int | None = _setting(
        None,
        "How many layers llama.cpp puts on the GPU; -1 is all.",
        "N",
        click.IntRange(-1, 2**16),
    )
    trust_remote_code: bool = _setting(
        False, "Run Python code that ships with the model.", None, bool
    )
    engine_arg: tuple[str, ...] = _setting(
        (), "An argument for the engine itself. Repeatable.", "KEY=VALUE"
    )
    adapter: tuple[str, ...] = _setting((), "A LoRA or a soft prompt. Repeatable.", "NAME=PATH")
    max_memory: tuple[str, ...] = _setting(
        (), "The most that weights may take on a device, such as 8GiB. Repeatable.", "[cpu=]SIZE"
    )
    offload_folder: str | None = _setting(None, "Where weights beyond --max-memory go.", "PATH")

    loader: str | None = _setting(
        None, "Returns the model and tokenizer for a yield loop.", "MODULE:FUNCTION"
    )
    loop_text: str | None = _setting(
        None,
        "Whether a loop yields new text or all its text so far.",
        None,
        click.Choice(["delta", "cumulative"]),
    )
    extension: tuple[str, ...] = _setting(
        (), "Hooks on input and output. Repeatable.", "MODULE:OBJECT"
    )

    drain_delay: float = _setting(
        0, "After SIGTERM, how long new calls are still accepted.", "SECONDS", _Seconds(0)
    )
    drain_seconds: float = _setting(
        25, "After the delay, how long running calls may take to finish.", "SECONDS", _Seconds(0)
    )
    stall_seconds: float = _setting(
        300, "How long a caller may leave its stream unread.", "SECONDS", _Seconds(1)
    )
    connection_seconds: float | None = _setting(
        None,
        "How long a caller keeps a connection before it looks for replicas again.",
        "SECONDS",
        _Seconds(1),
    )
    watchdog_seconds: float = _setting(
        120, "How long one step of the engine may take before we exit.", "SECONDS", _Seconds(1)
    )

    tls_cert: str | None = _setting(None, "A PEM certificate chain, for TLS on each port.", "FILE")
    tls_key: str | None = _setting(None, "The PEM key of --tls-cert.", "FILE")
    tls_client_ca: str | None = _setting(
        None, "PEM authorities, one of which must have signed each client's certificate.", "FILE"
    )
    token_file: str | None = _setting(None, "Bearer tokens that may call, one a line.", "FILE")
    socket_mode: str = _setting("660", "The file mode of each Unix socket.", "OCTAL")

    metrics_listen: str | None = _setting(None, "Where to serve Prometheus metrics.", "HOST:PORT")
    log_format: str = _setting(
        "text", "How the log is written.", None, click.Choice(["text", "json"])
    )

    @property
    def model_name(self) -> str:
        return self.served_name or public_name(self.model)

    def queue_length(self, slots: int) -> int:
        """Return how many requests may wait. Only a loaded engine knows its number of slots."""
        if self.max_queue is None:
            return max(_LEAST_DEFAULT_QUEUE, _DEFAULT_QUEUE_PER_SLOT * slots)
        return self.max_queue

    def load_options(self) -> LoadOptions:
        shared = {option.name for option in fields(LoadOptions)} & vars(self).keys()
        options = {name: getattr(self, name) for name in shared}
        options["engine_args"] = parse_pairs("--engine-arg", self.engine_arg)
        adapters = _split_pairs("--adapter", self.adapter, "NAME=PATH")
        options["adapters"] = {name: os.path.expanduser(path) for name, path in adapters}
        if len(options["adapters"]) < len(self.adapter):
            raise StartupError("two of --adapter have the same name; rename one")
        options["max_memory"] = dict(size.rpartition("=")[::2] for size in self.max_memory)
        return LoadOptions(**options)


def parse_pairs(flag: str, pairs: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` strings. A value is JSON if it reads as JSON, and text otherwise."""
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
