"""One answer on its way from the backend to the mailbox."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from tokenwire_backends import EngineDead
from tokenwire_server.errors import CallError, Reason
from tokenwire_server.model import ServedModel
from tokenwire_server.request.planner import Plan
from tokenwire_server.stream.answer import Answer, Ending
from tokenwire_server.stream.mailbox import Mailbox

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Record:
    """What has happened to a call so far. Durations are in seconds."""

    request_id: str
    arrived: float = field(default_factory=time.monotonic)
    plan: Plan | None = None
    queue: float | None = None
    first_token: float | None = None
    last_token: float | None = None
    completion_tokens: int = 0
    ending: Ending | None = None

    def elapsed(self) -> float:
        return time.monotonic() - self.arrived


class Generations:
    """Runs each answer in a task of its own, apart from its reader. However slow that reader is,
    the engine goes on, and a stop sequence frees the slot at once."""

    def __init__(self, max_concurrent: int, on_engine_death: Callable[[EngineDead], None]) -> None:
        self._slots = asyncio.Semaphore(max_concurrent)
        self._on_engine_death = on_engine_death
        self._running: dict[Mailbox, asyncio.Task[None]] = {}

    def start(self, model: ServedModel, plan: Plan, record: Record) -> Mailbox:
        mailbox = Mailbox(plan.min_chunk_tokens)
        mailbox.put_text(plan.echo)
        task = asyncio.create_task(self._run(model, plan, record, mailbox))
        task.add_done_callback(lambda _: self._running.pop(mailbox))
        self._running[mailbox] = task
        return mailbox

    def cancel(self, mailbox: Mailbox) -> None:
        """Does not await: once a write has failed, gRPC never resumes the handler that called."""
        if task := self._running.get(mailbox):
            task.cancel()

    def fail_all(self, reason: Reason, message: str) -> None:
        for mailbox, task in self._running.items():
            if task.cancel():
                mailbox.fail(CallError(reason, message))

    async def _run(self, model: ServedModel, plan: Plan, record: Record, mailbox: Mailbox) -> None:
        queued = time.monotonic()
        try:
            async with self._slots:
                record.queue = time.monotonic() - queued
                await _pump(model, plan, record, mailbox)
        except EngineDead as error:
            mailbox.fail(CallError(Reason.ENGINE_DEAD, "the engine has died"))
            self._on_engine_death(error)
        except Exception:
            log.exception("request %a failed", record.request_id)
            mailbox.fail(CallError(Reason.JOB_FAILED, "generation failed; see the server's log"))


async def _pump(model: ServedModel, plan: Plan, record: Record, mailbox: Mailbox) -> None:
    answer = Answer(plan.rules, model.vocabulary)
    async with aclosing(model.backend.generate(plan.job)) as steps:
        async for step in steps:
            for token in step.token_ids:
                record.last_token = record.elapsed()
                if not record.completion_tokens:
                    record.first_token = record.last_token
                record.completion_tokens += 1
                delta = answer.feed(token)
                mailbox.put(delta)
                if delta.ending:
                    record.ending = delta.ending
                    return
    raise RuntimeError("the backend stopped before the answer had ended")
