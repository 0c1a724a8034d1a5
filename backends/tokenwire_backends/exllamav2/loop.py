"""ExLlamaV2's dynamic generator as a `StepLoop`: its scheduler and cache, with our sampler.

Its own sampler orders and counts penalties differently, and its results withhold a token while a
character is unfinished. Taking each job's logits avoids both.
"""

import hashlib
import os
from functools import partial
from typing import Any, Self

import torch
from exllamav2.generator import ExLlamaV2DynamicJob

from tokenwire_backends.errors import EngineDead, JobFailed, first_line, job_failure
from tokenwire_backends.interface import EngineStats, Job, Sampling, Step
from tokenwire_backends.runtime.host_sampling import SequenceSampler
from tokenwire_backends.runtime.loop import Outcome
from tokenwire_backends.runtime.sequence import Sequence

# The generator finds cached pages by their ids alone, and each page's hash covers those before it.
# So a sequence's first id carries a hash of its cache salt in the bits above these.
_TOKEN_BITS = 23
_SALT_BYTES = 5
# The key is secret, so that no caller can choose a salt whose hash is another's.
_SALT_KEY = os.urandom(16)


class _SampledJob(ExLlamaV2DynamicJob):  # type: ignore[misc]
    def __init__(self, sequence: Sequence, outcomes: list[Outcome]) -> None:
        remaining = sequence.job.max_tokens - sequence.generated
        salt = hashlib.blake2b(
            sequence.job.cache_salt.encode(), digest_size=_SALT_BYTES, key=_SALT_KEY
        )
        ids = torch.tensor([sequence.ids])
        ids[0, 0] |= int.from_bytes(salt.digest()) << _TOKEN_BITS
        super().__init__(ids, remaining, identifier=sequence)
        self._sequence = sequence
        self._sampler = SequenceSampler(sequence)
        self._outcomes = outcomes

    def receive_logits(self, logits: torch.Tensor) -> tuple[torch.Tensor, None, None, None, bool]:
        """Sample one token and record it.

        The result is the token, three kinds of probability that we do not ask for, and a stop flag.
        """
        rows = logits[0, :1, : self.generator.model.config.vocab_size].numpy()
        try:
            cached = self.cached_pages * self.generator.page_size + self.cached_tokens
            self._sequence.cached_tokens = min(cached, len(self._sequence.job.prompt_ids))
            sampled = self._sampler.sample(rows)
            [token] = sampled.token_ids
            self._sequence.append(token)
            self._outcomes.append((self._sequence, self._sequence.report(sampled.logprobs)))
        except Exception as error:
            token = 0
            self._outcomes.append((self._sequence, job_failure(error)))
        return torch.tensor([[token]]), None, None, None, False


class GeneratorLoop:
    def __init__(self, generator: Any) -> None:
        self._generator = generator
        generator.model.forward_chunk = partial(_without_salt, generator.model.forward_chunk)
        self._jobs: dict[Sequence, _SampledJob] = {}
        self._outcomes: list[Outcome] = []

    @property
    def idle(self) -> bool:
        return not (self._jobs or self._outcomes)

    def stats(self) -> EngineStats:
        generator = self._generator
        return EngineStats(cache_use=len(generator.referenced_pages) / generator.max_pages)

    def warm_up(self) -> Self:
        self.add(Sequence.of(Job(prompt_ids=(0, 0), sampling=Sampling(), max_tokens=2)))
        while not self.idle:
            for _, result in self.step():
                if isinstance(result, JobFailed):
                    raise result
        return self

    def add(self, sequence: Sequence) -> None:
        try:
            job = _SampledJob(sequence, self._outcomes)
            self._generator.enqueue(job)
        except Exception as error:
            self._outcomes.append((sequence, job_failure(error)))
        else:
            self._jobs[sequence] = job

    @torch.inference_mode()  # Cancelling can move pages of the cache.
    def remove(self, sequence: Sequence) -> None:
        if job := self._jobs.pop(sequence, None):
            self._generator.cancel(job)

    def step(self) -> list[Outcome]:
        try:
            events = self._generator.iterate()
        except Exception as error:
            # The generator keeps no record of which pages a failed step had already changed.
            raise EngineDead(first_line(error)) from error
        outcomes: list[Outcome] = []
        for event in events:
            if event["stage"] == "prefill":
                sequence = event["job"].identifier
                sequence.computed = event["curr_progress"]
                outcomes.append((sequence, Step(prefilled=sequence.prefilled)))
        outcomes += self._outcomes
        self._outcomes.clear()
        for sequence, result in outcomes:
            if sequence.finished or isinstance(result, JobFailed):
                self.remove(sequence)
        return outcomes

    def close(self) -> None:
        self._generator.model.unload()


def _without_salt(forward: Any, input_ids: torch.Tensor, **options: Any) -> Any:
    return forward(input_ids=input_ids & (2**_TOKEN_BITS - 1), **options)
