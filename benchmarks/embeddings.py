"""Embed texts of mixed length: 32 callers with one text a call, against two baselines.

sentence-transformers gets the same texts as one list, in its own process.
Each baseline first tries its settings, and keeps the fastest.
"""

import asyncio
import multiprocessing
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache, partial
from typing import Any, TypeAlias

from benchmarks import servers
from benchmarks.models import load_tokenizer
from benchmarks.tables import describe_run, format_median, format_ratios, print_table
from benchmarks.texts import Texts
from benchmarks.wire import Connection, connect
from tokenwire.v1.embedding_pb2 import EmbedRequest, EmbedResponse
from tools.artifacts import EMBEDDING_MODEL, gguf_model, hub_model
from tools.workspace import say

# A contender embeds all the texts, and returns the seconds that this took.
_Contender: TypeAlias = Callable[[Sequence[str]], Awaitable[float]]

_CALLERS, _TEXTS = 32, 768
_SHORTEST, _LONGEST = 8, 240  # A text's tokens are spread evenly between these on a log scale.
_CALLS_ON_A_CONNECTION = 50  # llama-server closes a connection that has made many more.
_EMBED = "/tokenwire.v1.EmbeddingService/Embed"
_BATCH_SIZES = (8, 16, 32, 64, 128)
_LLAMA_FLAGS = [
    f"--embeddings -np {slots} -c {512 * slots} -b {tokens} -ub {tokens} -fa {flash}"
    for slots, tokens in ((1, 256), (4, 256), (32, 256), (32, 512), (32, 2048))
    for flash in ("on", "off")
]


async def measure(threads: int, rounds: int) -> None:
    folder, gguf = hub_model(EMBEDDING_MODEL), gguf_model("f32", EMBEDDING_MODEL)
    original = f"--original={folder}"
    ours = {
        "Tokenwire on transformers": (EMBEDDING_MODEL, "--device=cpu"),
        "Tokenwire on transformers, int8": (EMBEDDING_MODEL, "--device=cpu", "--quantize=int8"),
        "Tokenwire on llama.cpp": (gguf, original),
        "Tokenwire on llama.cpp, flash attention": (
            gguf,
            original,
            "--engine-arg=flash_attn_type=enabled",
        ),
    }
    trial, llama_seconds = _texts(-1)[: _TEXTS // 2], {}
    for flags in _LLAMA_FLAGS:
        async with _llama_server(threads, flags) as contender:
            llama_seconds[flags] = await _warm_seconds(contender, trial)
    flags = min(llama_seconds, key=llama_seconds.__getitem__)
    async with AsyncExitStack() as stack:
        library = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))

        def encoder(size: int) -> _Contender:
            work = partial(_encode_seconds, str(folder), threads, size)
            return lambda texts: asyncio.wrap_future(library.submit(work, texts))

        _, size = min([(await _warm_seconds(encoder(n), trial), n) for n in _BATCH_SIZES])
        contenders = {
            f"SentenceTransformer.encode, batch_size={size}": encoder(size),
            f"llama-server {flags}": await stack.enter_async_context(_llama_server(threads, flags)),
        }
        for name, arguments in ours.items():
            started = servers.tokenwire(*arguments, "--threads", threads)
            port = (await stack.enter_async_context(started)).port
            contenders[name] = partial(_serve_seconds, port, _over_grpc)
        rates = await _alternate(contenders, rounds)
    baselines = list(rates.values())[:2]
    print_table(
        f"Embeddings on {describe_run(EMBEDDING_MODEL, threads, rounds)}",
        ["server", "texts/s", "against sentence-transformers", "against llama-server"],
        [
            [name, format_median(own), *(_ratios(own, baseline) for baseline in baselines)]
            for name, own in rates.items()
        ],
    )


async def _alternate(contenders: dict[str, _Contender], rounds: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        texts = _texts(number)
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            rates[name].append(len(texts) / await _warm_seconds(contenders[name], texts))
            say(f"{name}: {rates[name][-1]:.0f} texts/s")
    return rates


async def _warm_seconds(contender: _Contender, texts: Sequence[str]) -> float:
    await contender(_texts(-2)[:_CALLERS])
    return await contender(texts)


def _ratios(own: list[float], baseline: list[float]) -> str:
    return (
        ""
        if own is baseline
        else format_ratios([a / b for a, b in zip(own, baseline, strict=True)])
    )


@cache
def _texts(round_number: int) -> list[str]:
    tokenizer = load_tokenizer(EMBEDDING_MODEL)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    writer, draw = Texts(tokenizer, "embeddings", round_number), random.Random(round_number).random
    lengths = [round(_SHORTEST * (_LONGEST / _SHORTEST) ** draw()) for _ in range(_TEXTS)]
    return [tokenizer.decode(writer.story(length)) for length in lengths]


@asynccontextmanager
async def _llama_server(threads: int, flags: str) -> AsyncIterator[_Contender]:
    async with servers.llama_server(gguf_model("f32", EMBEDDING_MODEL), threads, flags) as server:
        yield partial(_serve_seconds, server.port, _over_http)


async def _serve_seconds(
    port: int, embed: Callable[[Connection, str], Awaitable[object]], texts: Sequence[str]
) -> float:
    unsent = deque(texts)

    async def caller() -> None:
        while unsent:
            async with connect(port) as connection:
                for _ in range(_CALLS_ON_A_CONNECTION):
                    if unsent and not await embed(connection, unsent.popleft()):
                        raise RuntimeError("a call gave no vector")

    start = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(_CALLERS)))
    return time.perf_counter() - start


async def _over_grpc(connection: Connection, text: str) -> object:
    messages = connection.grpc_messages(_EMBED, EmbedRequest(inputs=[text]).SerializeToString())
    return [EmbedResponse.FromString(each).embeddings[0].values async for each in messages]


async def _over_http(connection: Connection, text: str) -> object:
    body = {"input": text, "encoding_format": "base64"}
    return (await connection.http_json("POST /v1/embeddings", body))["data"][0]["embedding"]


@cache
def _sentence_transformer(folder: str, threads: int) -> Any:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    return SentenceTransformer(folder, device="cpu")


def _encode_seconds(folder: str, threads: int, batch_size: int, texts: Sequence[str]) -> float:
    model = _sentence_transformer(folder, threads)
    start = time.perf_counter()
    model.encode(list(texts), batch_size=batch_size)
    return time.perf_counter() - start
