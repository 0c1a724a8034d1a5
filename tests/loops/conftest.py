from contextlib import ExitStack

import pytest

from tests.support.servers import ServerThread
from tokenwire_backends.registry import create_backend
from tokenwire_server.settings import Settings


@pytest.fixture
def serve():
    """Give the client of a server around one of the loops in `tests.support.loops`."""
    with ExitStack() as stack:

        def start(loop, text="delta", *, tokenizer=False, loader="load_tokenizer", **settings):
            loader = f"tests.support.loops:{loader}" if tokenizer else None
            model = f"tests.support.loops:{loop}"
            options = Settings.from_flags(
                model=model, loop_text=text, loader=loader, **settings
            ).load_options()
            server = ServerThread(create_backend("python", options), **settings)
            if server.exit_status.done():
                server.exit_status.result()
            return stack.enter_context(server).client

        yield start
