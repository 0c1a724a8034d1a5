"""The synchronous and asyncio clients, which differ only in how they wait."""

import asyncio
import time
from collections.abc import AsyncGenerator, Generator, Sequence
from functools import partial
from typing import Any, Self, Unpack

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tokenwire._channel import DEFAULT_TARGET, ChannelOptions, channel_options, is_this_machine
from tokenwire._completion import Completion
from tokenwire._errors import TokenwireError, translated_errors
from tokenwire._requests import GenerateOptions, PromptOptions, generate_request, tokenize_request
from tokenwire._resume import Attempts, Resumption
from tokenwire.text_files import is_bearer_token
from tokenwire.v1 import generation_pb2 as pb
from tokenwire.v1.generation_pb2_grpc import GenerationServiceStub


class _Connection:
    _grpc: Any
    _closed = False

    def __init__(
        self,
        target: str = DEFAULT_TARGET,
        *,
        credentials: grpc.ChannelCredentials | None = None,
        token: str | None = None,
        resume_attempts: int = 10,
        options: ChannelOptions = (),
    ) -> None:
        """Open a channel to `target`, which is `HOST:PORT` or `unix:PATH`.

        `token` is a bearer token, and `options` are gRPC channel arguments. A stream that breaks
        may make `resume_attempts` further calls.
        """
        if token is not None and not is_bearer_token(token := token.strip()):
            raise ValueError("token: must be printable ASCII, with no spaces")
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._attempts = partial(
            Attempts, attempts=max(resume_attempts, 0), has_replicas=not is_this_machine(target)
        )
        options = channel_options(target, options)
        if credentials:
            self._channel = self._grpc.secure_channel(target, credentials, options)
        else:
            self._channel = self._grpc.insecure_channel(target, options)
        self._stub = GenerationServiceStub(self._channel)
        self._health: Any = health_pb2_grpc.HealthStub(self._channel)

    def _open(self, stream: Resumption) -> Any:
        if self._closed:
            raise TokenwireError(grpc.StatusCode.CANCELLED, "the client is closed")
        request = stream.request()
        return self._stub.Generate(
            request, timeout=stream.attempts.timeout, metadata=self._metadata
        )


class Client(_Connection):
    """A connection to a Tokenwire server. Threads may share it.

        with Client("localhost:50051") as client:
            print(client.complete(messages=[{"role": "user", "content": "Hi"}]).text)

    A call that fails raises `TokenwireError`. `timeout` is its deadline, in seconds.
    """

    _grpc = grpc

    def generate(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Stream an answer to `prompt`, `messages` or `tokens`. Leaving the loop cancels it.

        If its replica is lost, the stream goes on from the next token on another one.
        """
        return self._stream(generate_request(prompt, options), timeout)

    def complete(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Completion:
        """Wait for the whole answer."""
        response = self._call(self._stub.Complete, generate_request(prompt, options), timeout)
        return Completion(response.choices, response.usage, options.get("json_schema"))

    def tokenize(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[PromptOptions],
    ) -> pb.TokenizeResponse:
        """Return the `token_ids` and the `text` of the prompt that `generate` would use."""
        request = tokenize_request(prompt, options)
        response: pb.TokenizeResponse = self._call(self._stub.Tokenize, request, timeout)
        return response

    def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        keep_special_tokens: bool = False,
        timeout: float | None = None,
    ) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, keep_special_tokens=keep_special_tokens)
        return str(self._call(self._stub.Detokenize, request, timeout).text)

    def get_model(self, *, timeout: float | None = None) -> pb.GetModelResponse:
        """Return the served model, and the defaults and limits in force."""
        model: pb.GetModelResponse = self._call(self._stub.GetModel, pb.GetModelRequest(), timeout)
        return model

    def health(self, service: str = "", *, timeout: float | None = None) -> bool:
        """Return whether the server is ready or, for "liveness", alive.

        Raise `TokenwireError` if it cannot be reached.
        """
        request = health_pb2.HealthCheckRequest(service=service)
        return _is_serving(self._call(self._health.Check, request, timeout))

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        attempts = self._attempts(timeout)
        while True:
            try:
                with translated_errors():
                    return method(request, timeout=attempts.timeout, metadata=self._metadata)
            except TokenwireError as error:
                attempts.after_refusal(error)

    def _stream(
        self, request: pb.GenerateRequest, timeout: float | None
    ) -> Generator[pb.GenerateResponse, None, None]:
        stream = Resumption(request, self._attempts(timeout))
        while True:
            call = self._open(stream)
            try:
                with translated_errors():
                    yield from map(stream.accept, call)
                return
            except TokenwireError as error:
                if stream.finished:
                    return
                pause = stream.pause_after(error)
            finally:
                call.cancel()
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
        **options: Unpack[GenerateOptions],
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        return self._stream(generate_request(prompt, options), timeout)

    async def complete(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Completion:
        response = await self._call(self._stub.Complete, generate_request(prompt, options), timeout)
        return Completion(response.choices, response.usage, options.get("json_schema"))

    async def tokenize(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[PromptOptions],
    ) -> pb.TokenizeResponse:
        request = tokenize_request(prompt, options)
        response: pb.TokenizeResponse = await self._call(self._stub.Tokenize, request, timeout)
        return response

    async def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        keep_special_tokens: bool = False,
        timeout: float | None = None,
    ) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, keep_special_tokens=keep_special_tokens)
        return str((await self._call(self._stub.Detokenize, request, timeout)).text)

    async def get_model(self, *, timeout: float | None = None) -> pb.GetModelResponse:
        request = pb.GetModelRequest()
        model: pb.GetModelResponse = await self._call(self._stub.GetModel, request, timeout)
        return model

    async def health(self, service: str = "", *, timeout: float | None = None) -> bool:
        request = health_pb2.HealthCheckRequest(service=service)
        return _is_serving(await self._call(self._health.Check, request, timeout))

    async def close(self) -> None:
        self._closed = True
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        attempts = self._attempts(timeout)
        while True:
            try:
                with translated_errors():
                    return await method(request, timeout=attempts.timeout, metadata=self._metadata)
            except TokenwireError as error:
                attempts.after_refusal(error)

    async def _stream(
        self, request: pb.GenerateRequest, timeout: float | None
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        stream = Resumption(request, self._attempts(timeout))
        while True:
            call = self._open(stream)
            try:
                with translated_errors():
                    async for response in call:
                        yield stream.accept(response)
                return
            except TokenwireError as error:
                if stream.finished:
                    return
                pause = stream.pause_after(error)
            finally:
                call.cancel()
            await asyncio.sleep(pause)


def _is_serving(response: health_pb2.HealthCheckResponse) -> bool:
    return response.status == health_pb2.HealthCheckResponse.SERVING
