"""A job's constraint as a grammar for vLLM, and our own check of the answer against it."""

import asyncio
import re

from tokenwire_backends.constraint import NO_FORCING, Constraint
from tokenwire_backends.interface import Job, Step, Vocabulary

_START_RULE = re.compile(r"^start:", re.MULTILINE)


class Grammars:
    """vLLM's masks let only the tokenizer's EOS end an answer, though a turn may end on another."""

    def __init__(self, vocabulary: Vocabulary, end_ids: frozenset[int]) -> None:
        eos = vocabulary.special_tokens().get(vocabulary.named_tokens.get("eos_token", ""))
        self._end_ids = end_ids
        # A caller's stop token that is ordinary text must fit the grammar, as on any engine.
        self._possible_endings = (vocabulary.special_ids | end_ids) - {eos}

    def lark(self, constraint: Constraint, job: Job) -> str:
        """Return the grammar, in which each of the job's ends of turn may follow a whole answer."""
        lark = constraint.lark
        if endings := sorted(job.ending_ids & self._possible_endings):
            tokens = " | ".join(f"<[{token}]>" for token in endings)
            lark = _START_RULE.sub(f"start: whole_answer ({tokens})?\nwhole_answer:", lark, count=1)
        # vLLM would spell forced text with special tokens, and gains nothing by forcing.
        return lark + NO_FORCING

    async def check(self, constraint: Constraint, job: Job, step: Step) -> None:
        """Follow the answer in our own grammar worker, which has the limits that vLLM lacks.

        When its grammar fails, vLLM also ends the turn as if the answer were whole.
        """
        for token in step.token_ids:
            if token not in job.ending_ids:
                constraint.extend([token])
                continue
            await _prepare(constraint)
            # Unless the grammar itself has this token, the answer must be whole.
            ends_turn = token in self._possible_endings and not constraint.allows(token)
            constraint.extend([min(self._end_ids) if ends_turn else token])
            break
        await _prepare(constraint)
        constraint.forced()


async def _prepare(constraint: Constraint) -> None:
    if work := constraint.prepare():
        await asyncio.wrap_future(work)
