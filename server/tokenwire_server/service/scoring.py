"""Score each candidate as a job of its own. The prefix cache lets them share their prompt."""

import asyncio
import math
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from tokenwire_backends import JobFailed
from tokenwire_server.core.errors import CallError
from tokenwire_server.core.types import CandidateScore
from tokenwire_server.preprocess.pipeline import ScorePlan
from tokenwire_server.service.admission import Ticket
from tokenwire_server.service.engine_call import Engine, EngineCall
from tokenwire_server.telemetry.record import Record


class Scoring(EngineCall):
    """A call of `Score`. Its next candidates join the queue as those before them get a slot.

    So the call needs one place in the queue, and takes turns with other calls for the slots.
    """

    def __init__(self, engine: Engine, plan: ScorePlan, record: Record) -> None:
        """Raise `CallError` if the call is not admitted."""
        tokens = len(plan.job.prompt_ids) + sum(map(len, plan.candidates))
        super().__init__(engine, engine.admit(record, plan.priority, tokens), record)
        self._plan, self._logprobs = plan, dict[int, float]()
        self.scores = asyncio.Future[list[CandidateScore]]()
        self._start(partial(self._score, 0))

    def _failed(self, error: CallError) -> None:
        if not self.scores.done():
            self.scores.set_exception(error)

    async def _score(self, start: int, ticket: Ticket) -> None:
        # The longer the queue, the more candidates one wait in it must pay for.
        end = min(start + 1 + len(ticket.account.queue), len(self._plan.candidates))
        if end < len(self._plan.candidates):
            self._start(partial(self._score, end))
        for index in range(start, end):
            self._logprobs[index] = await self._logprob(index, ticket)
        if len(self._logprobs) == len(self._plan.candidates) and not self.scores.done():
            self.engine.telemetry.prompt_computed(self._record)
            self.scores.set_result(self._with_shares())

    async def _logprob(self, index: int, ticket: Ticket) -> float:
        job, candidate, logprobs = self._plan.job, self._plan.candidates[index], []
        job = replace(job, prompt_ids=(*job.prompt_ids, *candidate))
        async with aclosing(self._token_steps(job, ticket, 1, preemptible=True)) as steps:
            async for step in steps:
                if step.token_ids:
                    logprobs = [score.logprob or 0 for score in step.prompt_scores]
                    if not index:
                        self._record.cached_tokens = step.cached_tokens
                    break
        if len(logprobs) < len(candidate):
            raise JobFailed("the backend gave too few logprobs")
        return math.fsum(logprobs[-len(candidate) :])

    def _with_shares(self) -> list[CandidateScore]:
        logprobs = [logprob for _, logprob in sorted(self._logprobs.items())]
        best = max(logprobs)
        total = math.fsum(math.exp(logprob - best) for logprob in logprobs)
        return [
            CandidateScore(logprob, math.exp(logprob - best) / total, len(ids))
            for logprob, ids in zip(logprobs, self._plan.candidates, strict=True)
        ]
