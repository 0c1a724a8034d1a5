"""One answer on its way from the backend to the mailbox."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field

from tokenwire_backends import EngineDead, Step, TextStep, Unsupported
from tokenwire_server.errors import CallError, Reason
from tokenwire_server.model import ServedModel
from tokenwire_server.request.planner import Plan
from tokenwire_server.stream.answer import Answer, Delta, Ending, TextAnswer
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
    prompt_tokens: int = 0
    completion_tokens: int = 0
    ending: Ending | None = None

    def elapsed(self) -> float:
        return time.monotonic() - self.arrived


class Generations:
    """Runs each answer in a task of its own, apart from its reader. However slow that reader is,
    the engine goes on, and a stop sequence frees the slot at once."""

    def __init__(self, on_engine_death: Callable[[EngineDead], None]) -> None:
        self._slots = asyncio.Semaphore(0)
        self._on_engine_death = on_engine_death
        self._running: dict[Mailbox, asyncio.Task[None]] = {}

    def open(self, max_concurrent: int) -> None:
        self._slots = asyncio.Semaphore(max_concurrent)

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
        except CallError as error:
            mailbox.fail(error)
        except Unsupported as error:
            mailbox.fail(model.unsupported(error.field, str(error)))
        except EngineDead as error:
            mailbox.fail(CallError(Reason.ENGINE_DEAD, "the engine has died"))
            self._on_engine_death(error)
        except Exception:
            log.exception("request %a failed", record.request_id)
            mailbox.fail(CallError(Reason.JOB_FAILED, "generation failed; see the server's log"))


async def _pump(model: ServedModel, plan: Plan, record: Record, mailbox: Mailbox) -> None:
    tokens, text = Answer(plan.rules, model.vocabulary), TextAnswer(plan.rules)

    def deltas(step: Step | TextStep) -> Iterable[Delta]:
        if isinstance(step, Step):
            return map(tokens.feed, step.token_ids)  # Lazy, so none is fed after the ending.
        record.prompt_tokens = step.prompt_tokens or record.prompt_tokens
        return [text.feed(step)]

    async with aclosing(model.backend.generate(plan.job)) as steps:
        async for step in steps:
            for delta in deltas(step):
                record.last_token = record.elapsed()
                record.first_token = record.first_token or record.last_token
                record.completion_tokens += delta.token_count
                delta.text = plan.hooks.on_output(delta.text, last=delta.ending is not None)
                mailbox.put(delta)
                if delta.ending:
                    record.ending = delta.ending
                    return
    raise RuntimeError("the backend stopped before the answer had ended")
