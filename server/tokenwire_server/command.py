"""`tokenwire serve`. `tokenwire --help` loads this file, so it imports little until it runs."""

import gc
import logging
import os
import signal
import sys
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

import click

from tokenwire_backends import LoadError
from tokenwire_backends.registry import choose_backend, create_backend
from tokenwire_server.errors import StartupError
from tokenwire_server.flags import command_parameters
from tokenwire_server.settings import Settings
from tokenwire_server.telemetry.logs import configure_logging

_SERVER_IMPORTS = (
    *("grpc_reflection", "huggingface_hub", "jinja2", "llguidance", "numpy"),
    *("opentelemetry", "prometheus_client", "psutil"),
)


@click.command(params=command_parameters())
def serve(**values: Any) -> None:
    """Serve a model over gRPC.

    MODEL is a hub name, a folder, a .gguf file, or org/repo/file.gguf on the hub. With
    --backend python it is module:function.

    Each option is also an environment variable: TOKENWIRE_LISTEN for --listen, and so on.
    """
    # Until there is a server to drain. A container's first process ignores a signal by default.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        status = _run(Settings(**values))
    except (LoadError, StartupError) as error:
        if values["log_format"] == "json":
            logging.critical("%s", error)
        else:
            click.echo(f"Error: {error}", err=True)
        status = 1
    # A download, a load or a tokenizer call cannot be interrupted, and a normal exit would wait for
    # its thread or tear the interpreter down under it.
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _tune_garbage_collection() -> None:
    # Each full collection would walk all that the engine has imported, and stall every stream.
    gc.freeze()
    # A few steps of a large batch make this many objects, and free them with no collection.
    gc.set_threshold(20_000)


def _run(settings: Settings) -> int:
    configure_logging(settings.log_format)
    options = settings.load_options()
    backend_name = choose_backend(settings.backend, options)
    if not all(map(find_spec, _SERVER_IMPORTS)):
        raise StartupError("the server is not installed: pip install 'tokenwire[server]'")

    # NumPy's BLAS would start threads that we never use, and that spin beside the engine's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    import asyncio

    import psutil

    from tokenwire_server.server import Server
    from tokenwire_server.watchdog import postpone_last_resort

    make_backend = partial(create_backend, backend_name, options)
    on_pulse = partial(postpone_last_resort, settings.watchdog_seconds)
    server = Server(settings, backend_name, make_backend, on_pulse, _tune_garbage_collection)
    # Not `asyncio.run`, which waits for those same threads.
    loop = asyncio.new_event_loop()
    for signum in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signum, server.stop)
    status = loop.run_until_complete(server.run())
    # A frozen worker cannot notice that we have gone, and would keep the GPU.
    for worker in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            # This one frees the others' shared memory, and then exits.
            if "multiprocessing.resource_tracker" not in " ".join(worker.cmdline()):
                worker.kill()
    return status
