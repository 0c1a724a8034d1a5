"""The tests in this folder take their expected values from the release."""

from contextlib import ExitStack
from functools import cache

import pytest

from tests.release.releases import RELEASE, TODAY, check_out, install_parrots


@pytest.fixture(scope="package")
def release(tmp_path_factory):
    return check_out(RELEASE, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="package")
def real_servers(release, real_server, chat_model, engines):
    """Give the release's server of a backend and today's, which hold the same model."""
    if engines.gpu:
        pytest.skip("two servers give the same answer only in float32 on a CPU")
    with ExitStack() as stack:

        @cache
        def start(backend):
            new = real_server(backend)
            model = new.client.get_model()
            options = ["--backend", backend, "--device", "cpu", "--served-name", model.model]
            options += ["--context-length", model.context_length]
            options += ["--max-concurrent", model.limits.max_concurrent]
            options += ["--dtype", "float32"] if backend == "transformers" else []
            old = stack.enter_context(release.serve(chat_model(backend), *options))
            assert old.client.get_model().versions["tokenwire"] == release.version
            return old, new

        yield start


@pytest.fixture(scope="package")
def plugin_servers(release, tmp_path_factory):
    """Give the release's server of a backend in `programs/parrot.py`, and today's."""
    site = install_parrots(tmp_path_factory.mktemp("site"))
    options = ("--engine-arg", "greeting=Hi: ", "--metrics-listen", "127.0.0.1:0")
    options += ("--http-listen", "127.0.0.1:0")
    setting = {"path": [site], "env": {"TOKENWIRE_CONTEXT_LENGTH": "200"}}
    with ExitStack() as stack:
        yield cache(
            lambda *flags: [
                stack.enter_context(source.serve("polly", *options, "--backend", *flags, **setting))
                for source in (release, TODAY)
            ]
        )
