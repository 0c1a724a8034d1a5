"""The service owns readiness, the drain, deadlines, admission, usage and each call's record.

An API opens a `call`, decodes its payload into a request, and translates what comes back.
Everything here belongs to the event loop.
"""

import asyncio
import logging
import sys
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from tokenwire_backends import Capability
from tokenwire_backends.pooling import PoolingInfo, Vectors
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import (
    CandidateScore,
    Chunk,
    DetokenizeRequest,
    EmbedRequest,
    Rank,
    Request,
    RerankRequest,
    Result,
    ScoreRequest,
    Usage,
)
from tokenwire_server.core.workers import Workers
from tokenwire_server.postprocess.detokenizer import detokenize
from tokenwire_server.postprocess.pooling import embeddings, ranks
from tokenwire_server.preprocess.pipeline import Plan, Preprocessor, ScorePlan
from tokenwire_server.preprocess.pooling import PoolingPlan, PoolingPreprocessor
from tokenwire_server.preprocess.validation import validate_detokenization
from tokenwire_server.service.admission import Admission, Call
from tokenwire_server.service.batcher import Batcher
from tokenwire_server.service.engine_call import Engine
from tokenwire_server.service.generation import TextGeneration, TokenGeneration
from tokenwire_server.service.prompt_list import answer_each
from tokenwire_server.service.rate_limits import RateLimits
from tokenwire_server.service.scoring import Scoring
from tokenwire_server.service.stream import ChunkStream
from tokenwire_server.telemetry.logs import log_failure
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry

log = logging.getLogger(__name__)

R = TypeVar("R")
T = TypeVar("T")
RequestT = TypeVar("RequestT", bound=Request)

_SHUTTING_DOWN = (Reason.SHUTTING_DOWN, "the server is shutting down")
_ENGINE_DEAD = (Reason.ENGINE_DEAD, "the engine has died")
# A client enforces its deadline a little before the server's copy of it runs out.
_DEADLINE_SLACK = 0.05
# A payload this small takes less time to decode than to hand to a thread.
_INLINE_BYTES = 2048


class Service:
    def __init__(self, telemetry: Telemetry, stall_seconds: float) -> None:
        self.ready, self.alive, self.closed = False, True, False
        self._telemetry, self._stall_seconds = telemetry, stall_seconds
        self._workers = Workers()
        self._engine: Engine | Batcher | None = None
        self._refusal: tuple[Reason, str] | None = (Reason.LOADING, "the model is loading")
        self._open_calls = 0
        self._idle = asyncio.Event()
        self._changed = asyncio.Event()

    def open(self, backend: Any, preprocessor: Preprocessor | PoolingPreprocessor) -> None:
        """Start to serve. The backend is of the kind that the preprocessor's model describes."""
        model, shared = preprocessor.model, (RateLimits(), self._telemetry, self.engine_died)
        if model.pooling:
            self._engine = Batcher(backend, model, *shared)
        else:
            admission = Admission(model.info.max_concurrent, model.max_queue)
            self._engine = Engine(backend, model, admission, *shared)
        self._preprocessor: Any = preprocessor
        self.vocabulary = model.vocabulary
        self._generation = TokenGeneration if model.gives_tokens else TextGeneration
        self._telemetry.loaded(model)
        self._refusal = None
        self._announce(ready=True)

    async def drain(self, delay: float, seconds: float) -> None:
        """Accept calls for `delay`, then refuse new and waiting ones and let the others finish."""
        self._announce(ready=False)
        if delay:
            await asyncio.sleep(delay)
        self._refusal = _SHUTTING_DOWN
        if self._engine:
            self._engine.refuse_waiting(*_SHUTTING_DOWN)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._open_calls:
                    self._idle.clear()
                    await self._idle.wait()

    def engine_died(self, error: Exception) -> None:
        if self.alive:
            log.critical("the engine has died: %s", error, exc_info=error.__cause__)
        self.alive, self._refusal = False, _ENGINE_DEAD
        if self._engine:  # A call that got a slot now would count as a suspect.
            self._engine.refuse_waiting(*_ENGINE_DEAD)
        self._announce(ready=False)

    def close(self) -> None:
        """Refuse new calls, and fail all that are open."""
        self.closed, self._refusal = True, _SHUTTING_DOWN if self.alive else _ENGINE_DEAD
        self._announce(ready=False)
        if self._engine:
            self._engine.fail_all(*self._refusal)

    async def changed(self) -> None:
        """Wait until `ready`, `alive` or `closed` may have changed."""
        await self._changed.wait()

    @property
    def model(self) -> ServedModel:
        model: ServedModel = self._accepting().model
        return model

    def model_for(self, record: Record) -> ServedModel:
        return self.model.as_seen_by(record.tenant)

    @asynccontextmanager
    async def call(self, record: Record) -> AsyncIterator[None]:
        """Hold a call to its deadline, and record its end. Cancel it if its caller has gone.

        A call fails with `CallError`, or with `TimeoutError` at its deadline.
        """
        self._open_calls += 1
        try:
            async with asyncio.timeout(record.timeout) as deadline:
                yield
        except CallError as error:
            record.status, record.reason = error.reason.status, error.reason.name
            raise
        except asyncio.CancelledError:
            expired = record.arrived + record.elapsed() > record.deadline - _DEADLINE_SLACK
            record.status = "DEADLINE_EXCEEDED" if expired else "CANCELLED"
            raise
        except Exception as error:
            if deadline.expired():
                record.status = "DEADLINE_EXCEEDED"
                raise
            log_failure(f"request {record.request_id!a}", error)
            record.status, record.reason = Reason.JOB_FAILED.status, Reason.JOB_FAILED.name
            raise CallError(Reason.JOB_FAILED, "see the server's log") from None
        finally:
            _release_locals(sys.exception())
            self._open_calls -= 1
            self._idle.set()
            self._telemetry.ended(record)

    async def decode(self, decoder: Callable[[bytes], T], payload: bytes, record: Record) -> T:
        """Run an API's decoder without holding up the event loop."""
        self.check_accepting(record)
        record.request_bytes = len(payload)
        return await self.offload(partial(decoder, payload), len(payload), record)

    async def offload(self, work: Callable[[], T], size: int, record: Record) -> T:
        """Decode or encode about `size` bytes, on a worker thread unless they are few."""
        if size <= _INLINE_BYTES:
            return work()
        return await self._workers.run(work, size, record.tenant, record.arrived)

    def check_accepting(self, record: Record) -> None:
        engine = self._accepting()
        if record.uses_model:  # An overloaded server spends nothing more on a request.
            engine.check_room(record.tenant)

    async def tokenize(self, request: Request, record: Record) -> tuple[Sequence[int], str]:
        self._accepting()
        preprocessor: Preprocessor | PoolingPreprocessor = self._preprocessor
        return await self._preprocess(preprocessor.tokenize, _of_tenant(request, record), record)

    async def detokenize(self, request: DetokenizeRequest, record: Record) -> str:
        return await self._preprocess(partial(_detokenize, self.model), request, record)

    @asynccontextmanager
    async def generate(
        self, request: Request, record: Record
    ) -> AsyncIterator[AsyncIterator[Chunk]]:
        """Give the answer's chunks, inside a `call`. Leaving the block cancels what still runs."""
        self._begin(None, request.request_id, record)
        record.chat, record.resumed = bool(request.chat), bool(request.resume)
        request = _of_tenant(request, record)
        plan: Plan = await self._preprocess(self._preprocessor.plan, request, record)
        del request  # It may be far larger than the prompt that was kept of it.
        record.planned(plan.job, len(plan.choices))
        engine: Engine = self._accepting()
        call = engine.admit(record, plan.priority, len(plan.job.prompt_ids), len(plan.choices))
        async with self._chunks(engine, call, plan, record) as chunks:
            yield chunks

    async def generate_each(
        self,
        requests: list[Request],
        record: Record,
        read: Callable[[int, AsyncIterator[Chunk]], Awaitable[None]],
    ) -> None:
        """Check and admit a list of prompts as a whole, and have `read` take each one's chunks.

        The list is emptied. Each prompt after the first is reported as a call of its own.
        """
        self._begin(None, requests[0].request_id, record)
        requests[:] = (_of_tenant(request, record) for request in requests)
        plans: list[Plan] = await self._preprocess(self._preprocessor.plan_each, requests, record)
        requests.clear()
        engine: Engine = self._accepting()
        tokens = sum(len(plan.job.prompt_ids) for plan in plans)
        call = engine.admit(record, plans[0].priority, tokens, len(plans[0].choices))

        async def answer(index: int, plan: Plan) -> None:
            own = record.for_another_prompt() if index else record
            async with self.call(own) if index else nullcontext():
                if self._refusal and (self.closed or not call.begun):
                    raise CallError(*self._refusal)
                own.planned(plan.job, len(plan.choices))
                async with self._chunks(engine, call, plan, own) as chunks:
                    await read(index, chunks)

        await answer_each(plans, answer, engine, record.tenant, lambda: bool(self._refusal))

    async def score(self, request: ScoreRequest, record: Record) -> Result[list[CandidateScore]]:
        self._begin(None, request.request_id, record)
        request = _of_tenant(request, record)
        plan: ScorePlan = await self._preprocess(self._preprocessor.plan_scoring, request, record)
        record.prompt_tokens = len(plan.job.prompt_ids)
        scoring = Scoring(self._accepting(), plan, record)
        try:
            scores = await scoring.scores
        finally:
            scoring.cancel()
        scored_tokens = sum(score.tokens for score in scores)
        usage = Usage(record.prompt_tokens, scored_tokens, record.cached_tokens)
        return Result(scores, usage, plan.truncated_tokens)

    async def embed(self, request: EmbedRequest, record: Record) -> Result[Vectors]:
        self._begin(Capability.EMBED, request.request_id, record)
        return await self._pool(self._preprocessor.plan_embedding, embeddings, request, record)

    async def rerank(self, request: RerankRequest, record: Record) -> Result[list[Rank]]:
        self._begin(Capability.RERANK, request.request_id, record)
        return await self._pool(self._preprocessor.plan_reranking, ranks, request, record)

    @asynccontextmanager
    async def _chunks(
        self, engine: Engine, call: Call, plan: Plan, record: Record
    ) -> AsyncIterator[AsyncIterator[Chunk]]:
        generation = self._generation(engine, call, plan, record)
        try:
            stream = ChunkStream(generation, plan, record)
            async with stream.watched(self._stall_seconds):
                yield stream
        finally:
            generation.cancel()

    async def _pool(
        self,
        make_plan: Callable[[R], PoolingPlan],
        postprocess: Callable[[list[Vectors], R, PoolingInfo], T],
        request: R,
        record: Record,
    ) -> Result[T]:
        plan = await self._preprocess(make_plan, request, record)
        record.prompt_tokens, batcher = plan.tokens, self._accepting()
        outputs = await batcher.run(plan.inputs, record)
        value = postprocess(outputs, request, batcher.model.pooling)
        return Result(value, Usage(record.prompt_tokens), plan.truncated_tokens)

    def _begin(self, task: Capability | None, request_id: str, record: Record) -> None:
        limits.check_size("request_id", request_id, limits.REQUEST_ID_CHARACTERS, "characters")
        record.request_id = request_id or record.request_id
        self.model.require_task(task)

    async def _preprocess(self, step: Callable[[R], T], request: R, record: Record) -> T:
        self.check_accepting(record)
        work = partial(step, request)
        return await self._workers.run(work, record.request_bytes, record.tenant, record.arrived)

    def _accepting(self) -> Any:
        """Return the `Engine` or the `Batcher`, whichever `_begin` has checked the call to need."""
        if self._refusal:
            raise CallError(*self._refusal)
        assert self._engine
        return self._engine

    def _announce(self, *, ready: bool) -> None:
        self.ready = ready
        self._changed.set()
        self._changed = asyncio.Event()


def _of_tenant(request: RequestT, record: Record) -> RequestT:
    return request if request.tenant is record.tenant else replace(request, tenant=record.tenant)


def _detokenize(model: ServedModel, request: DetokenizeRequest) -> str:
    validate_detokenization(request, model)
    keep = request.keep_special_tokens
    return detokenize(model.vocabulary, request.token_ids, keep_special_tokens=keep)


def _release_locals(error: BaseException | None) -> None:
    """An error ends up in reference cycles, and its frames would keep a large request there."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
