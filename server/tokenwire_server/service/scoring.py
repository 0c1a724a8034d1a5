"""Score each candidate as a job of its own. The prefix cache lets them share their prompt."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from tokenwire_backends import JobFailed
from tokenwire_server.core.errors import CallError
from tokenwire_server.core.types import CandidateScore
from tokenwire_server.preprocess.pipeline import ScorePlan
from tokenwire_server.service.engine_call import Engine, EngineCall
from tokenwire_server.telemetry.record import Record


class Scoring(EngineCall):
    """It takes the slots that are free as it arrives, or else waits for one.

    So a call with many candidates needs no more room in the queue than any other.
    """

    def __init__(self, engine: Engine, plan: ScorePlan, record: Record) -> None:
        super().__init__(engine, record)
        self._plan, self._unstarted = plan, iter(enumerate(plan.candidates))
        self._logprobs: dict[int, float] = {}
        self.scores = asyncio.Future[list[CandidateScore]]()
        free_slots = engine.admission.slots - engine.admission.running
        self._start([self._work] * min(max(free_slots, 1), len(plan.candidates)), plan.priority)

    def _failed(self, error: CallError) -> None:
        if not self.scores.done():
            self.scores.set_exception(error)

    async def _work(self) -> None:
        for index, candidate in self._unstarted:
            self._logprobs[index] = await self._logprob(candidate, is_first=not index)
        if len(self._logprobs) == len(self._plan.candidates) and not self.scores.done():
            self.engine.telemetry.prompt_computed(self._record)
            self.scores.set_result(self._with_shares())

    async def _logprob(self, candidate: Sequence[int], *, is_first: bool) -> float:
        job, logprobs = self._plan.job, []
        job = replace(job, prompt_ids=(*job.prompt_ids, *candidate))
        async with aclosing(self.engine.backend.generate(job)) as steps:
            async for step in steps:
                logprobs += [score.logprob for score in step.prompt_scores]
                if is_first:
                    self._record.cached_tokens = step.cached_tokens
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
