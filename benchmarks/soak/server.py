"""A server with tenants, under a cap on memory, and a tenant's calls to it."""

import asyncio
import re
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.wire import HOST, Connection, connect
from tokenwire import AsyncClient
from tools.ports import free_port

SLOTS = 16
SHARES = {"small": 1, "large": 3, "other": 1}
_SAMPLE_SECONDS = 0.05


def token_of(tenant: str) -> str:
    return f"token-of-{tenant}"


class Server:
    def __init__(self, process: psutil.Process, target: str, http_port: int, log: Path) -> None:
        self.process, self.target, self._http_port, self._log = process, target, http_port, log
        self.peak_bytes = 0  # A run sets this to 0 as it starts.
        self.cap_bytes = float("inf")

    def client(self, tenant: str) -> AsyncClient:
        """Open a connection of its own, whose calls are never sent again."""
        own = [("grpc.use_local_subchannel_pool", 1)]
        return AsyncClient(self.target, token=token_of(tenant), resume_attempts=0, options=own)

    @asynccontextmanager
    async def http(self, tenant: str) -> AsyncIterator[Connection]:
        async with connect(self._http_port) as connection:
            connection.http_headers["Authorization"] = f"Bearer {token_of(tenant)}"
            yield connection

    async def post(self, tenant: str, path: str, body: object) -> Any:
        async with self.http(tenant) as connection:
            return await connection.http_json(f"POST {path}", body)

    def memory(self) -> int:
        """Add up the server and its children. Forked workers share most of their pages."""
        total = self.process.memory_info().rss
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                total += child.memory_full_info().uss
        return total

    def metric(self, name: str) -> float:
        url = re.findall(r"metrics on (\S+)", self._log.read_text())[0]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            return sum(map(float, re.findall(rf"(?m)^tokenwire_{name} (.*)", page.read().decode())))

    def traceback(self) -> str:
        found = re.search(r"(?m)^.*\n *Traceback.*(\n .*)*", self._log.read_text())
        return found[0] if found else ""

    async def hold_to_cap(self) -> None:
        """Kill the server once it passes its cap, as a container's limit would."""
        while self.peak_bytes <= self.cap_bytes:
            own = self.process.memory_info().rss
            self.peak_bytes = max(self.peak_bytes, own)
            await asyncio.sleep(_SAMPLE_SECONDS)
        print(f"killed at {self.peak_bytes / 1e6:.0f} MB, above its cap on memory")
        self.process.kill()


@asynccontextmanager
async def serving(model: str, *flags: str) -> AsyncIterator[Server]:
    with tempfile.TemporaryDirectory() as name:
        folder, http_port = Path(name), free_port()
        target, log, tenants = f"unix:{folder}/socket", folder / "log", folder / "tenants.toml"
        entry = '[tenants.{}]\ntokens = ["{}"]\nshare = {}\n'
        tenants.write_text("".join(entry.format(t, token_of(t), s) for t, s in SHARES.items()))
        command = [sys.executable, "-m", "tokenwire", "serve", model, "--listen", target]
        command += [f"--http-listen={HOST}:{http_port}", f"--metrics-listen={HOST}:0"]
        command += [f"--tenants={tenants}", *flags]
        with log.open("wb") as output, subprocess.Popen(command, stderr=output) as process:
            server = Server(psutil.Process(process.pid), target, http_port, log)
            watching = asyncio.create_task(server.hold_to_cap())
            try:
                while "serving" not in log.read_text():
                    if process.poll() is not None:
                        sys.exit(log.read_text())
                    await asyncio.sleep(0.2)
                yield server
            finally:
                watching.cancel()
                process.kill()
