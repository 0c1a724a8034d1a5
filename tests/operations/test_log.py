"""The log, whoever writes to it and whether or not anyone reads it."""

import json
import os
import re
import socket
import struct
import subprocess
import tty
from contextlib import contextmanager, suppress

import psutil
import trustme

from tests.support.scrape import Scrape
from tests.support.servers import TIMEOUT, TOKENWIRE, ServerProcess, eventually, refused
from tests.support.unruly_loop import FLOOD_LINES
from tokenwire import Client
from tools.workspace import ROOT

LOOP = ("tests.support.unruly_loop:obey", "--backend=python", "--loop-text=delta")
QUOTED = "\x1b[2J\x9b\nforged"


class Reader:
    """The far end of standard error, which is read only when a test asks for something."""

    def __init__(self, descriptor):
        self._descriptor, self.data = descriptor, b""

    def until(self, pattern):
        while not (found := re.search(pattern, self.data)):
            more = os.read(self._descriptor, 2**20)
            assert more, self.data
            self.data += more
        return found


@contextmanager
def served_into(ends, *flags):
    """Give a process whose standard error is a pipe or a terminal, its reader, and a client."""
    reading, writing = ends
    arguments = [*TOKENWIRE, "serve", *LOOP, "--listen=127.0.0.1:0", *flags]
    with subprocess.Popen(arguments, stderr=writing, cwd=ROOT) as process:
        os.close(writing)
        try:
            reader = Reader(reading)
            target = reader.until(rb"serving .* on (\S+)\n")[1].decode()
            with Client(target, resume_attempts=0) as client:
                yield process, reader, client
        finally:
            process.kill()
            os.close(reading)


def test_an_unread_log_drops_and_counts_lines_and_holds_nothing_up():
    with served_into(os.pipe(), "--metrics-listen=127.0.0.1:0") as (process, reader, client):
        url = reader.until(rb"metrics on (\S+)")[1].decode()
        assert [client.complete(prompt).text for prompt in ("flood", "a")] == ["done"] * 2
        reader.until(rb"WARNING dropped \d+ lines")
        client.complete("a", request_id="later")
        reader.until(rb'id="later"')
        dropped = sum(map(int, re.findall(rb"WARNING dropped (\d+) lines", reader.data)))
        kept = reader.data.count(b"flood\n") + reader.data.count(b"INFO request ")
        assert kept + dropped == FLOOD_LINES + 3
        eventually(lambda: Scrape(url)("tokenwire_dropped_log_lines_total") == dropped)

        client.complete("flood")
        children = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait(TIMEOUT) == 0
        eventually(lambda: not any(map(is_running, children)))


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_the_watchdog_ends_a_process_whose_log_is_unread():
    with served_into(os.pipe(), "--watchdog-seconds=1") as (process, _, client):
        client.complete("flood")
        with refused("UNAVAILABLE", "ENGINE_DEAD"):
            client.complete("hang")
        assert process.wait(TIMEOUT) == 1


def test_a_terminal_gets_no_escape_code_and_the_last_words_before_a_crash():
    ends = os.openpty()
    tty.setraw(ends[1])
    with served_into(ends) as (_, reader, client):
        client.complete(f"quote {QUOTED}")
        with refused("UNAVAILABLE", ""):
            client.complete("crash")
        reader.until(b"last words")
        reader.until(re.escape(rb"logged \x1b[2J\x9b") + b"\n  forged")
    assert rb"warned \x1b[2J\x9b" in reader.data
    assert rb"native \xff \x1b[2J\x9b" in reader.data
    assert b"\x1b" not in reader.data


def call_with_header(connection, name, value):
    """Send `GetModel` as raw HTTP/2, since gRPC's own client refuses to send control characters."""

    def frame(kind, flags, stream, body=b""):
        return len(body).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + body

    headers = {
        b":method": b"POST",
        b":scheme": b"http",
        b":path": b"/tokenwire.v1.GenerationService/GetModel",
        b":authority": b"localhost",
        b"content-type": b"application/grpc",
        b"te": b"trailers",
        b"traceparent": b"00-" + b"1" * 32 + b"-" + b"1" * 16 + b"-01",
        name: value,
    }
    block = b"".join(b"\0%c%b%c%b" % (len(k), k, len(v), v) for k, v in headers.items())
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0)
    connection.sendall(preface + frame(1, 4, 1, block) + frame(0, 1, 1, bytes(5)))


def test_a_header_is_escaped_and_the_log_outlives_its_relay():
    with ServerProcess(*LOOP, env={"OTEL_TRACES_EXPORTER": "console"}, cwd=ROOT) as server:
        with socket.create_connection(server.target.split(":")) as connection:
            call_with_header(connection, b"tracestate", b"\x1b[2Jwiped")
            server.wait_for_log(re.escape(r"\x1b[2Jwiped"))
        assert "\x1b" not in server.log

        children = psutil.Process(server.process.pid).children()
        [relay] = [child for child in children if "log_relay" in " ".join(child.cmdline())]
        relay.kill()
        server.wait_for_log("relay has ended")
        server.client.complete("a", request_id="direct")
        assert server.logged("direct")["status"] == "OK"


def test_a_json_log_holds_only_json(tmp_path, socket_path):
    certificate = trustme.CA().issue_cert("localhost")
    certificate.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    flags = (
        "--log-format=json",
        f"--listen=unix:{socket_path}",
        "--tls-cert",
        pem,
        "--tls-key",
        pem,
    )
    with ServerProcess(*LOOP, *flags, cwd=ROOT) as server:
        port = server.wait_for_log(r"serving .*127\.0\.0\.1:(\d+)")[1]
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
            server.wait_for_log("(?i)handshake failed")
        server.client.complete(f"quote {QUOTED}")
        server.process.terminate()
        assert server.process.wait(TIMEOUT) == 0
        entries = [json.loads(line) for line in server.log.splitlines()]
    writers = {
        "logged": "library",
        "warned": "py.warnings",
        "printed": "stderr",
        "native": "stderr",
    }
    for word, logger in writers.items():
        assert [entry["logger"] for entry in entries if word in entry["message"]] == [logger]
