"""Models that take images. Expected values come from each engine's own library."""

from contextlib import ExitStack, contextmanager
from functools import cache

import pytest

from tests.support import tiny_vision
from tests.support.servers import ServerThread
from tests.support.vision_reference import MtmdReference, VisionReference
from tokenwire_backends import LoadOptions
from tokenwire_backends.registry import create_backend
from tools import artifacts

GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": 0}


@contextmanager
def serving(name, model, _flag=None, mmproj=None, settings=None, **options):
    """Serve in this process, which is quicker to start and lets a test reach the backend."""
    options |= {"device": "cpu", "context_length": 1024, "mmproj": mmproj and str(mmproj)}
    backend = create_backend(name, LoadOptions(model=str(model), **options))
    with ServerThread(backend, **settings or {}) as server:
        server.backend = backend
        yield server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Give the arguments that serve a tiny model of a family on a backend, and its reference."""

    @cache
    def build(family, backend):
        if backend == "transformers":
            folder = tiny_vision.save(tmp_path_factory.mktemp(family), family)
            return [folder], VisionReference(folder)
        [folder], reference = build(family, "transformers")
        if backend != "llama-cpp":
            return [folder], reference
        artifacts.convert_to_gguf(folder, model := folder / "model.gguf", "f32")
        artifacts.convert_to_gguf(folder, mmproj := folder / "mmproj.gguf", "f32", "--mmproj")
        return [model, "--mmproj", mmproj], MtmdReference(model, mmproj)

    return lambda family, backend="transformers": build(family, backend)


@pytest.fixture(scope="session")
def served(engines, tiny):
    """Give a backend's one server of a tiny SmolVLM."""
    options = ["--http-listen", "127.0.0.1:0"]
    options += ["--context-length", 1024, "--tool-format", "hermes"]
    with ExitStack() as stack:
        yield cache(
            lambda name: stack.enter_context(
                engines.serve(name, *tiny("idefics3", name)[0], *options)
            )
        )
