"""The memory for decoding and resizing images, and how tenants share it."""

import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from PIL import ExifTags, Image, ImageFile

from tests.support.pictures import asking, noise, png, saved
from tests.support.servers import TIMEOUT, eventually, refused
from tests.vision.conftest import serving
from tokenwire import Client
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends.loading import host
from tokenwire_server.preprocess.image_files import read_image

FIRST = "chat.messages[0].parts[0].image"
SCAN = saved(Image.new("1", (8192, 8192)))


def another(data, number):
    """Return the same image in a file with another hash."""
    return data + str(number).encode()


@pytest.fixture(scope="module", params=["transformers", "llama-cpp"])
def server(request, engines, tiny):
    engines.require(backend := request.param)
    arguments, _ = tiny("idefics3", backend)
    with (
        serving(backend, *arguments, settings={"tenant_header": "x-tenant"}) as server,
        Client(server.target, metadata=[("x-tenant", "a")], resume_attempts=0) as server.a,
    ):
        yield server


@pytest.fixture
def watched(server, monkeypatch):
    """Give a context in which each decoding waits for a release, and then gives a small image."""
    monkeypatch.setattr(host, "free_memory", lambda: 2**34)
    images = server.backend._images
    state = SimpleNamespace(started=[], release=threading.Semaphore(0))
    own = images._prepare

    def prepare(file):
        state.started.append(file.size)
        assert state.release.acquire(timeout=TIMEOUT)
        return own(read_image("image", png(0)))

    @contextmanager
    def watching():
        monkeypatch.setattr(images, "_prepare", prepare)
        with ThreadPoolExecutor(16) as state.pool:
            try:
                yield state
            finally:
                state.release.release(100)

    return watching


def ask(state, server, data, tenant="a"):
    totals = server.server.telemetry.totals
    running = totals.running
    options = {"messages": asking(data), "max_tokens": 1, "metadata": [("x-tenant", tenant)]}
    call = state.pool.submit(server.client.complete, **options)
    eventually(lambda: totals.running > running)
    return call


def test_scans_that_cannot_fit_are_refused_undecoded(server, monkeypatch):
    loaded, load = [], ImageFile.ImageFile.load
    monkeypatch.setattr(
        ImageFile.ImageFile, "load", lambda image: loaded.append(image.size) or load(image)
    )
    with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG"):
        server.a.complete(messages=asking(*[SCAN] * 32))
    assert set(loaded) == {(1, 1)}


def test_an_orientation_after_a_pngs_pixels_counts():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    chunk, data = b"eXIf" + exif.tobytes()[6:], saved(noise(0, (96, 64)))
    chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    file = read_image("image", data[:-12] + chunk + data[-12:])
    assert file.size == file.decode().size == (64, 96)


@pytest.mark.parametrize("size", [(30_000_000, 1), (20_000_000, 1)])
def test_an_image_over_the_budget_is_refused_with_the_cause(server, size):
    with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED", FIRST) as caught:
        server.a.complete(messages=asking(saved(Image.new("1", size))))
    assert f"{size[0]} by 1 pixels takes more than 1536 MiB" in caught.value.message


def test_huge_images_are_open_one_at_a_time(server, watched):
    with watched() as state:
        calls = [ask(state, server, another(SCAN, number)) for number in range(4)]
        for done, call in enumerate(calls, 1):
            eventually(lambda done=done: len(state.started) == done)
            assert server.a.tokenize("The event loop has had a turn.").token_ids
            assert len(state.started) == done
            state.release.release()
            assert call.result(TIMEOUT).usage.completion_tokens == 1


def test_a_caller_who_leaves_frees_no_memory_that_is_in_use(server, watched):
    with watched() as state:
        message = {"role": "ROLE_USER", "parts": [{"image": {"data": another(SCAN, "left")}}]}
        request = pb.GenerateRequest(chat={"messages": [message]})
        stream = server.stub.Generate(request, metadata=[("x-tenant", "a")])
        eventually(lambda: state.started)
        stream.cancel()
        eventually(lambda: not server.server.telemetry.totals.running)
        call = ask(state, server, another(SCAN, "next"))
        assert server.a.tokenize("The event loop has had a turn.").token_ids
        assert len(state.started) == 1
        state.release.release(2)
        assert call.result(TIMEOUT).usage.completion_tokens == 1


def test_tenants_take_turns(server, watched):
    with watched() as state:
        for number in range(8):
            ask(state, server, another(png(0), number))
        ask(state, server, png(0, (90, 60)), tenant="b")
        state.release.release()
        eventually(lambda: len(state.started) == 3)
        assert state.started[2] == (90, 60)


def test_an_image_that_the_container_cannot_hold_is_not_the_callers_fault(server, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 500 * 2**20)
    with refused("UNAVAILABLE", "OUT_OF_MEMORY") as caught:
        server.a.complete(messages=asking(SCAN), max_tokens=1)
    assert "and 500 MiB is free" in caught.value.message
    assert server.a.complete(messages=asking(png(1)), max_tokens=1).token_ids


@pytest.mark.parametrize("step", ["load", "copy", "tobytes"])
def test_a_failed_allocation_is_named_in_one_line(server, monkeypatch, caplog, step):
    def fail(*_, **__):
        raise MemoryError

    data = another(png(2), step)
    monkeypatch.setattr(Image.Image, step, fail)
    with refused("UNAVAILABLE", "OUT_OF_MEMORY"):
        server.a.complete(messages=asking(data), max_tokens=1)
    assert "the server is out of memory for an image" in caplog.text
    assert "Traceback" not in caplog.text


OPEN_WITH_FEW_ADDRESSES = """
import resource, sys, psutil
from tokenwire_server.preprocess.image_files import read_image
data, limit = sys.stdin.buffer.read(), psutil.Process().memory_info().vms + 40 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
read_image("image", data)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux obeys `ulimit -v`")
@pytest.mark.parametrize(
    ("mode", "lossless"), [("RGB", False), ("RGB", True), ("RGBA", False)], ids=["VP8", "L", "X"]
)
def test_a_webp_file_that_cannot_be_opened_for_memory_is_not_damaged(mode, lossless):
    data = saved(Image.new(mode, (4096, 2048)), "WEBP", lossless=lossless, method=0)
    command = [sys.executable, "-c", OPEN_WITH_FEW_ADDRESSES]
    result = subprocess.run(command, input=data, capture_output=True, timeout=TIMEOUT, check=False)
    assert b"out of memory for an image: it needs 64 MiB" in result.stderr.splitlines()[-1]
