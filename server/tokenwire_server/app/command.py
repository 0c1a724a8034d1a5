"""`tokenwire serve`. `tokenwire --help` loads this file, so it imports little until it runs."""

import json
import logging
import math
import os
import signal
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from functools import partial
from importlib.util import find_spec
from typing import Any

import click

from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.loading import hub
from tokenwire_backends.options import Flag, flag_name
from tokenwire_backends.registry import check_backend, choose_backend
from tokenwire_server.app.out_of_memory import as_out_of_memory, fail_before_the_kernel_kills
from tokenwire_server.app.output import Output
from tokenwire_server.app.variables import check_variables, turn_off_usage_reports
from tokenwire_server.core.errors import StartupError
from tokenwire_server.settings import Settings

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SERVER_IMPORTS = (
    *("grpc_reflection", "grpc_status", "huggingface_hub", "jinja2", "llguidance", "numpy"),
    *("opentelemetry", "prometheus_client", "psutil", "jsonschema_rs", "jsonschema_specifications"),
    *("msgspec", "PIL", "starlette", "uvicorn"),
)


def command_parameters() -> list[click.Parameter]:
    """Return the model, the server's own settings, and then the engine's options."""
    model, *engine = fields(LoadOptions)
    own = fields(Settings)[1 + len(engine) :]
    return [click.Argument([model.name], envvar="TOKENWIRE_MODEL"), *map(_Option, [*own, *engine])]


class _Option(click.Option):
    def __init__(self, setting: Field[Any]) -> None:
        flag, name = Flag.of(setting), flag_name(setting)
        default = () if setting.default is MISSING else setting.default
        kind: Any = click.Choice(flag.choices) if flag.choices else None
        if flag.within:
            kind = (_Seconds if isinstance(flag.within[0], float) else click.IntRange)(*flag.within)
        super().__init__(
            [name, setting.name],
            type=kind,
            help=flag.help + " Repeatable." * isinstance(default, tuple),
            metavar=flag.metavar,
            envvar="TOKENWIRE_" + name.removeprefix("--").replace("-", "_").upper(),
            default=default,
            show_default=bool(default),
            multiple=isinstance(default, tuple),
            is_flag=isinstance(default, bool),
        )

    def value_from_envvar(self, ctx: click.Context) -> Any:
        """Read one value or a JSON array. Click would split at spaces, which a stop may contain."""
        value = self.resolve_envvar_value(ctx)
        if value is None or not self.multiple:
            return super().value_from_envvar(ctx)
        try:
            values = json.loads(value)
        except ValueError:
            return [value]
        is_list = isinstance(values, list) and all(isinstance(item, str) for item in values)
        return values if is_list else [value]


class _Seconds(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(seconds := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number of seconds", param, ctx)
        return seconds


@click.command(params=command_parameters())
def serve(**values: Any) -> None:
    """Serve a model over gRPC, and with --http-listen over the OpenAI and Anthropic APIs.

    MODEL is a hub name or URL, a folder or a .gguf file; org/repo:Q4_K_M picks one of several GGUF
    files. With --backend python it is module:function.

    Each option is also an environment variable: TOKENWIRE_LISTEN for --listen, and so on.
    """
    # This holds until there is a server to drain. A container's first process would ignore it.
    for signum in _STOP_SIGNALS:
        signal.signal(signum, lambda *_: os._exit(0))
    output, status = Output(values["log_format"]), 1
    try:
        turn_off_usage_reports()
        check_variables(click.get_current_context())
        status = _run(Settings.from_flags(**values), output)
    except BaseException as error:
        if isinstance(shown := as_out_of_memory(error) or error, LoadError | StartupError):
            output.fail(shown)
        else:
            logging.critical("the server has failed", exc_info=True)
    output.close()
    # A download, a load or a tokenizer call cannot be interrupted, and a normal exit would wait for
    # its thread or tear the interpreter down under it.
    os._exit(status)


def _run(settings: Settings, output: Output) -> int:
    options = settings.load_options()
    check_backend(settings.backend, options)
    if not all(map(find_spec, _SERVER_IMPORTS)):
        raise StartupError("the server is not installed: pip install 'tokenwire[server]'")

    # NumPy's BLAS would start threads that we never use, and that spin beside the engine's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    import asyncio

    from tokenwire_server.app.server import Server

    server = Server(settings, partial(choose_backend, settings.backend, options), owns_process=True)
    server.telemetry.totals.dropped_log_lines = lambda: output.dropped_lines
    # `asyncio.run` would wait for those same threads.
    loop = asyncio.new_event_loop()
    for signum in _STOP_SIGNALS:
        loop.add_signal_handler(signum, server.stop)
    try:
        running = loop.create_task(server.run())
        starting = fail_before_the_kernel_kills(running, lambda: server.service.ready)
        loop.run_until_complete(starting)
        return loop.run_until_complete(running)
    finally:
        _kill_workers(spared=output.relay_pid)
        hub.discard_open_downloads()


def _kill_workers(spared: int) -> None:
    """A frozen worker cannot notice that we have gone, and would keep the GPU."""
    import psutil

    for worker in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            # This one frees the others' shared memory, and then exits.
            is_tracker = "multiprocessing.resource_tracker" in " ".join(worker.cmdline())
            if worker.pid != spared and not is_tracker:
                worker.kill()
