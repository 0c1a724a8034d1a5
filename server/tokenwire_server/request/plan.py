"""What a valid request comes to: a job for the backend, and the stages for its tokens."""

from dataclasses import dataclass

from tokenwire_backends import Job
from tokenwire_server.extensions import Hooks
from tokenwire_server.stream.answer import Answer, Ending, TextAnswer


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    job: Job
    answer: Answer | TextAnswer  # It has been fed the job's `resumed_ids`.
    ending: Ending | None  # If those already end the answer.
    hooks: Hooks
    priority: int
    echo: str
    min_chunk_tokens: int
    truncated_tokens: int
    seed: int | None  # `None` if the backend was given none.
    resume_token: str
