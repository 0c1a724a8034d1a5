"""The handlers of `GenerationService`.

They take raw bytes, so that parsing happens off the event loop and a malformed request gets one of
our statuses.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import TypeAlias, TypeVar

import grpc

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.edge import lookups, responses, statuses
from tokenwire_server.errors import CallError, Reason
from tokenwire_server.generation import Generations, Record
from tokenwire_server.logs import log_request
from tokenwire_server.model import ServedModel
from tokenwire_server.request import limits
from tokenwire_server.request.parsing import parse
from tokenwire_server.request.planner import Plan, plan_generation

log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
T = TypeVar("T")

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["GenerationService"].full_name
_LARGE_REQUEST_BYTES = 64 * 2**10
# A client enforces its deadline a little before the server's copy of it runs out.
_DEADLINE_SLACK = 0.05


class GenerationService:
    def __init__(self, generations: Generations) -> None:
        self._generations = generations
        self._state: ServedModel | tuple[Reason, str] = (Reason.LOADING, "the model is loading")
        # Large requests wait only for each other, and never take more than one core.
        self._small_requests = ThreadPoolExecutor(4, "request")
        self._large_requests = ThreadPoolExecutor(1, "large-request")

    def open(self, model: ServedModel) -> None:
        self._state = model

    def close(self, reason: Reason, message: str) -> None:
        """Refuse new calls. Those under way go on."""
        self._state = (reason, message)

    def handler(self) -> grpc.GenericRpcHandler:
        unary = grpc.unary_unary_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Generate": grpc.unary_stream_rpc_method_handler(self._generate),
            "Complete": unary(self._complete),
            "Tokenize": unary(partial(self._look_up, lookups.tokenize)),
            "Detokenize": unary(partial(self._look_up, lookups.detokenize)),
            "GetModel": unary(partial(self._look_up, lookups.get_model)),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _generate(self, payload: bytes, context: Context) -> None:
        async def send(message: pb.GenerateResponse) -> None:
            await context.write(message.SerializeToString())

        async with _errors_as_statuses(context):
            with _logged(context) as record:
                await self._answer(payload, record, send)

    async def _complete(self, payload: bytes, context: Context) -> bytes:
        messages: list[pb.GenerateResponse] = []

        async def keep(message: pb.GenerateResponse) -> None:
            messages.append(message)

        async with _errors_as_statuses(context):
            with _logged(context) as record:
                await self._answer(payload, record, keep)
                return responses.serialize(responses.join(messages), "use Generate")

    async def _look_up(
        self, lookup: Callable[[bytes, ServedModel], bytes], payload: bytes, context: Context
    ) -> bytes:
        async with _errors_as_statuses(context):
            return await self._off_loop(lookup, payload)

    async def _answer(
        self, payload: bytes, record: Record, send: Callable[[pb.GenerateResponse], Awaitable[None]]
    ) -> None:
        plan = record.plan = await self._off_loop(partial(_plan, record), payload)
        record.prompt_tokens = len(plan.job.prompt_ids)
        model = self._model()
        responder = responses.Responder(model, plan, record)
        mailbox = self._generations.start(model, plan, record)
        try:
            while True:
                delta = await mailbox.take()
                await send(responder.message(delta))
                if delta.ending:
                    return
        finally:
            self._generations.cancel(mailbox)

    async def _off_loop(self, work: Callable[[bytes, ServedModel], T], payload: bytes) -> T:
        large = len(payload) > _LARGE_REQUEST_BYTES
        threads = self._large_requests if large else self._small_requests
        return await asyncio.wrap_future(threads.submit(work, payload, self._model()))

    def _model(self) -> ServedModel:
        if isinstance(self._state, tuple):
            raise CallError(*self._state)
        return self._state


def _plan(record: Record, payload: bytes, model: ServedModel) -> Plan:
    request = parse(pb.GenerateRequest, payload)
    limits.check_size("request_id", request.request_id, limits.REQUEST_ID_CHARACTERS, "characters")
    record.request_id = request.request_id or record.request_id
    return plan_generation(request, model)


@asynccontextmanager
async def _errors_as_statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except CallError as error:
        await statuses.abort(context, error)
    except grpc.aio.BaseError:
        raise  # A write failed: the caller has gone.
    except Exception:
        log.exception("a call failed")
        await statuses.abort(context, CallError(Reason.JOB_FAILED, "see the server's log"))


@contextmanager
def _logged(context: Context) -> Iterator[Record]:
    record = Record(secrets.token_hex(8))
    try:
        yield record
    except CallError as error:
        _log(record, statuses.CODES[error.reason].name, error.reason.name)
        raise
    except (asyncio.CancelledError, grpc.aio.BaseError):
        remaining = context.time_remaining()
        expired = remaining is not None and remaining < _DEADLINE_SLACK
        _log(record, "DEADLINE_EXCEEDED" if expired else "CANCELLED")
        raise
    except Exception:
        _log(record, "INTERNAL", Reason.JOB_FAILED.name)
        raise
    _log(record, "OK")


def _log(record: Record, status: str, reason: str | None = None) -> None:
    plan = record.plan
    decoding = (record.last_token or 0) - (record.first_token or 0)
    log_request(
        record.request_id,
        status=status,
        reason=reason,
        finish=record.ending.reason.name if record.ending else None,
        prompt_tokens=record.prompt_tokens if plan else None,
        completion_tokens=record.completion_tokens if plan else None,
        queue_ms=_milliseconds(record.queue),
        first_token_ms=_milliseconds(record.first_token),
        tokens_per_second=round((record.completion_tokens - 1) / decoding, 1) if decoding else None,
        seed=plan.seed if plan else None,
    )


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)
