"""A `PoolingBackend` for any function from a batch to its outputs, on a thread of its own."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import EngineStats, ModelInfo, Tokenizer
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.pooling import PoolingInfo, PoolingInput, Vectors
from tokenwire_backends.runtime.cores import EngineThreads
from tokenwire_backends.runtime.sizing import default_context

T = TypeVar("T")

# A CPU is no faster on more, and a batch cannot be interrupted.
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 512, 16_384


@dataclass(frozen=True, kw_only=True)
class LoadedPooler:
    info: ModelInfo
    pooling: PoolingInfo
    tokenizer: Tokenizer
    batch_tokens: int
    pool: Callable[[Sequence[PoolingInput]], Vectors]
    threads: EngineThreads | None


class PoolingEngine:
    facts: ModelInfo
    pooling: PoolingInfo
    tokenizer: Tokenizer
    batch_tokens: int

    def __init__(self, load_model: Callable[[], LoadedPooler]) -> None:
        self._load_model = load_model
        # Loading on it too keeps the engine to one OpenMP team; each thread would get its own.
        self._thread = ThreadPoolExecutor(1, "engine")

    async def load(self) -> None:
        self._model = model = await self._on_thread(self._load_model)
        self.facts, self.pooling, self.tokenizer = model.info, model.pooling, model.tokenizer
        self.batch_tokens = model.batch_tokens

    async def pool(self, inputs: Sequence[PoolingInput]) -> Vectors:
        return await self._on_thread(self._pool, inputs)

    async def ping(self) -> EngineStats:
        return await self._on_thread(EngineStats)

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)

    def _on_thread(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._thread.submit(function, *arguments))

    def _pool(self, inputs: Sequence[PoolingInput]) -> Vectors:
        if self._model.threads:
            self._model.threads.make_room()
        return self._model.pool(inputs)


def pooling_context(options: LoadOptions, window: int | None, trained_length: int | None) -> int:
    """Return the longest input. A model is often trained on less than its positions allow."""
    if window and (options.context_length or 0) > window:
        context = options.context_length
        raise LoadError(f"--context-length {context} is above the model's window; use {window}")
    longest = default_context(window)
    return options.context_length or min(trained_length or longest, longest)
