"""The synchronous and asyncio clients, which differ only in how they wait."""

import asyncio
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, Unpack

import grpc
from grpc_health.v1 import health_pb2

from tokenwire._channel import (
    DEFAULT_TARGET,
    ChannelOptions,
    Channels,
    Stubs,
    channel_options,
    is_this_machine,
)
from tokenwire._completion import Completion
from tokenwire._errors import TokenwireError, client_closed
from tokenwire._metadata import Metadata, Pairs, Token, authorization, checked, overlay
from tokenwire._requests import (
    EmbedOptions,
    GenerateOptions,
    PromptOptions,
    RerankOptions,
    ScoreOptions,
    embed_request,
    generate_request,
    rerank_request,
    score_request,
    tokenize_request,
)
from tokenwire._resume import Resumption
from tokenwire._retries import Attempts, RetryPolicy
from tokenwire.v1 import generation_pb2 as pb
from tokenwire.v1.embedding_pb2 import EmbedResponse, RerankResponse


class _Connection:
    _grpc: Any

    def __init__(
        self,
        target: str = DEFAULT_TARGET,
        *,
        credentials: grpc.ChannelCredentials | None = None,
        token: Token = None,
        metadata: Metadata | None = None,
        resume_attempts: int = 10,
        wait_for_room: bool = False,
        options: ChannelOptions = (),
    ) -> None:
        """Open a channel to `target`, which is `HOST:PORT` or `unix:PATH`.

        `token` is a bearer token, or a function that is asked for one before each try. `metadata`
        goes with each call, and `options` are gRPC channel arguments. A call that breaks may make
        `resume_attempts` further tries. With `wait_for_room`, a call waits out `QUEUE_FULL` until
        its timeout.
        """
        if not callable(token):
            authorization(token)  # A malformed token is refused here, not at the first call.
        self._token, self._metadata = token, checked(metadata)
        self._policy = RetryPolicy(resume_attempts, not is_this_machine(target), wait_for_room)
        options = channel_options(target, options)
        if credentials:
            open_channel = partial(self._grpc.secure_channel, target, credentials, options)
        else:
            open_channel = partial(self._grpc.insecure_channel, target, options)
        self._channels = Channels(open_channel)

    def _arguments(self, timeout: float | None, metadata: Pairs) -> dict[str, Any]:
        """Return the keyword arguments of one try."""
        of_client = overlay(self._metadata, authorization(self._token))
        return {"timeout": timeout, "metadata": overlay(of_client, metadata)}


class Client(_Connection):
    """A connection to a Tokenwire server. Threads may share it.

        with Client("localhost:50051") as client:
            print(client.complete(messages=[{"role": "user", "content": "Hi"}]).text)

    A call that fails raises `TokenwireError`. `timeout` is its deadline, in seconds, and its
    `metadata` is added to the client's.
    """

    _grpc = grpc

    def generate(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Stream an answer to `prompt`, `messages` or `tokens`. Leaving the loop cancels it.

        If its replica is lost, the stream goes on from the next token on another one.
        """
        return self._stream(generate_request(prompt, options), timeout, checked(metadata))

    def complete(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Completion:
        """Wait for the whole answer."""
        response = self._call("Complete", generate_request(prompt, options), timeout, metadata)
        return Completion(response.choices, response.usage, options.get("json_schema"))

    def score(
        self,
        prompt: str | None = None,
        *,
        candidates: Sequence[str],
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[ScoreOptions],
    ) -> pb.ScoreResponse:
        """Return the `logprob` and the `share` of each candidate, in order, as `scores`."""
        request = score_request(prompt, candidates, options)
        response: pb.ScoreResponse = self._call("Score", request, timeout, metadata)
        return response

    def embed(
        self,
        inputs: str | Sequence[str],
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[EmbedOptions],
    ) -> EmbedResponse:
        """Return the `values` of each text's vector, in order, as `embeddings`."""
        request = embed_request(inputs, options)
        response: EmbedResponse = self._call("Embed", request, timeout, metadata)
        return response

    def rerank(
        self,
        query: str,
        texts: Sequence[str],
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[RerankOptions],
    ) -> RerankResponse:
        """Return the `index` and the `score` of each text, best first, as `ranks`."""
        request = rerank_request(query, texts, options)
        response: RerankResponse = self._call("Rerank", request, timeout, metadata)
        return response

    def tokenize(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[PromptOptions],
    ) -> pb.TokenizeResponse:
        """Return the `token_ids` and the `text` of the prompt that `generate` would use."""
        request = tokenize_request(prompt, options)
        response: pb.TokenizeResponse = self._call("Tokenize", request, timeout, metadata)
        return response

    def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        keep_special_tokens: bool = False,
        timeout: float | None = None,
        metadata: Metadata | None = None,
    ) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, keep_special_tokens=keep_special_tokens)
        return str(self._call("Detokenize", request, timeout, metadata).text)

    def get_model(
        self, *, timeout: float | None = None, metadata: Metadata | None = None
    ) -> pb.GetModelResponse:
        """Return the served model, and the defaults and limits in force."""
        request = pb.GetModelRequest()
        model: pb.GetModelResponse = self._call("GetModel", request, timeout, metadata)
        return model

    def health(
        self, service: str = "", *, timeout: float | None = None, metadata: Metadata | None = None
    ) -> bool:
        """Return whether the server is ready or, for "liveness", alive.

        Raise `TokenwireError` if it cannot be reached.
        """
        request = health_pb2.HealthCheckRequest(service=service)
        with self._channels.call() as stubs:
            response = stubs.health.Check(request, **self._arguments(timeout, checked(metadata)))
        return _is_serving(response)

    def close(self) -> None:
        for channel in self._channels.release():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self, method: str, request: object, timeout: float | None, metadata: Metadata | None
    ) -> Any:
        attempts, pairs = Attempts(self._policy, timeout), checked(metadata)
        while True:
            arguments = self._arguments(attempts.timeout, pairs)
            try:
                with self._channels.call() as stubs:
                    response = stubs.method(method)(request, **arguments)
            except TokenwireError as error:
                pause = attempts.pause_after(error)
            else:
                attempts.answered()
                return response
            time.sleep(pause)

    def _stream(
        self, request: pb.GenerateRequest, timeout: float | None, metadata: Pairs
    ) -> Generator[pb.GenerateResponse, None, None]:
        attempts = Attempts(self._policy, timeout)
        stream = Resumption(request, attempts)
        while True:
            arguments = self._arguments(attempts.timeout, metadata)
            try:
                with (
                    self._channels.call() as stubs,
                    _cancelling(stubs.generation.Generate(stream.request(), **arguments)) as call,
                ):
                    yield from map(stream.accept, call)
                return
            except TokenwireError as error:
                if stream.finished:
                    return
                pause = stream.pause_after(error)
            time.sleep(pause)


class AsyncClient(_Connection):
    """`Client` for asyncio, with the same methods. Make it inside the loop that will use it.

    async with AsyncClient("localhost:50051") as client:
        async for chunk in client.generate("Once upon a time"):
            print(chunk.text, end="")
    """

    _grpc = grpc.aio

    def generate(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        return self._stream(generate_request(prompt, options), timeout, checked(metadata))

    async def complete(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Completion:
        request = generate_request(prompt, options)
        response = await self._call("Complete", request, timeout, metadata)
        return Completion(response.choices, response.usage, options.get("json_schema"))

    async def score(
        self,
        prompt: str | None = None,
        *,
        candidates: Sequence[str],
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[ScoreOptions],
    ) -> pb.ScoreResponse:
        request = score_request(prompt, candidates, options)
        response: pb.ScoreResponse = await self._call("Score", request, timeout, metadata)
        return response

    async def embed(
        self,
        inputs: str | Sequence[str],
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[EmbedOptions],
    ) -> EmbedResponse:
        request = embed_request(inputs, options)
        response: EmbedResponse = await self._call("Embed", request, timeout, metadata)
        return response

    async def rerank(
        self,
        query: str,
        texts: Sequence[str],
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[RerankOptions],
    ) -> RerankResponse:
        request = rerank_request(query, texts, options)
        response: RerankResponse = await self._call("Rerank", request, timeout, metadata)
        return response

    async def tokenize(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        metadata: Metadata | None = None,
        **options: Unpack[PromptOptions],
    ) -> pb.TokenizeResponse:
        request = tokenize_request(prompt, options)
        response: pb.TokenizeResponse = await self._call("Tokenize", request, timeout, metadata)
        return response

    async def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        keep_special_tokens: bool = False,
        timeout: float | None = None,
        metadata: Metadata | None = None,
    ) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, keep_special_tokens=keep_special_tokens)
        return str((await self._call("Detokenize", request, timeout, metadata)).text)

    async def get_model(
        self, *, timeout: float | None = None, metadata: Metadata | None = None
    ) -> pb.GetModelResponse:
        request = pb.GetModelRequest()
        model: pb.GetModelResponse = await self._call("GetModel", request, timeout, metadata)
        return model

    async def health(
        self, service: str = "", *, timeout: float | None = None, metadata: Metadata | None = None
    ) -> bool:
        request = health_pb2.HealthCheckRequest(service=service)
        with self._try() as stubs:
            call = stubs.health.Check(request, **self._arguments(timeout, checked(metadata)))
            return _is_serving(await call)

    async def close(self) -> None:
        for channel in self._channels.release():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @contextmanager
    def _try(self) -> Iterator[Stubs]:
        """gRPC ends the calls of a closed channel as if their tasks had been cancelled."""
        try:
            with self._channels.call() as stubs:
                yield stubs
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self._channels.closed and task and not task.cancelling():
                raise client_closed() from None
            raise

    async def _call(
        self, method: str, request: object, timeout: float | None, metadata: Metadata | None
    ) -> Any:
        attempts, pairs = Attempts(self._policy, timeout), checked(metadata)
        while True:
            arguments = self._arguments(attempts.timeout, pairs)
            try:
                with self._try() as stubs:
                    response = await stubs.method(method)(request, **arguments)
            except TokenwireError as error:
                pause = attempts.pause_after(error)
            else:
                attempts.answered()
                return response
            await asyncio.sleep(pause)

    async def _stream(
        self, request: pb.GenerateRequest, timeout: float | None, metadata: Pairs
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        attempts = Attempts(self._policy, timeout)
        stream = Resumption(request, attempts)
        while True:
            arguments = self._arguments(attempts.timeout, metadata)
            try:
                with (
                    self._try() as stubs,
                    _cancelling(stubs.generation.Generate(stream.request(), **arguments)) as call,
                ):
                    async for response in call:
                        yield stream.accept(response)
                return
            except TokenwireError as error:
                if stream.finished:
                    return
                pause = stream.pause_after(error)
            await asyncio.sleep(pause)


@contextmanager
def _cancelling(call: Any) -> Iterator[Any]:
    try:
        yield call
    finally:
        # An interceptor, such as OpenTelemetry's, may hide the call in a generator. Closing that
        # drops the call, and gRPC cancels a call that is dropped.
        if isinstance(call, Generator):
            call.close()
        else:
            call.cancel()


def _is_serving(response: health_pb2.HealthCheckResponse) -> bool:
    return response.status == health_pb2.HealthCheckResponse.SERVING
