"""Keep one `llama-server` for each set of flags, for as long as a workload needs it."""

from collections.abc import Collection
from contextlib import AsyncExitStack

from benchmarks import servers
from benchmarks.models import model_file
from benchmarks.rounds import TRIAL_ROUND, run_round, warm_up
from benchmarks.servers import Server
from benchmarks.workloads import Figure


class LlamaPool:
    def __init__(self, model: str, kind: str, threads: int) -> None:
        self._model, self._file, self._threads = model, model_file(model, kind), threads
        self._running: dict[str, tuple[Server, AsyncExitStack]] = {}

    async def server(self, flags: str) -> Server:
        """Return the server with these flags, and start it if it is not running."""
        if flags not in self._running:
            launch = servers.llama_server(self._file, self._threads, flags)
            stack = AsyncExitStack()
            server = await stack.enter_async_context(launch)
            self._running[flags] = server, stack
            await warm_up(server, self._model)
        return self._running[flags][0]

    async def try_flags(self, name: str, flags: str) -> dict[Figure, float]:
        return await run_round(await self.server(flags), self._model, name, TRIAL_ROUND)

    async def keep_only(self, needed: Collection[str]) -> None:
        """Stop the other servers, since each holds a KV cache."""
        for flags in self._running.keys() - set(needed):
            await self._running.pop(flags)[1].aclose()

    async def aclose(self) -> None:
        await self.keep_only(())
